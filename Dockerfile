ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

# A new named volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --no-create-home keelmq \
    && install -d -o keelmq -g keelmq /var/lib/keelmq /var/lib/keelmq-archive

COPY . /tmp/keelmq
RUN cd /tmp/keelmq \
    && python -m pip install --no-cache-dir --disable-pip-version-check -c constraints.txt \
        '.[archive,kafka]' \
    && install -m 755 container/healthcheck.py /usr/local/bin/keelmq-healthcheck \
    && rm -rf /tmp/keelmq

USER 10001:10001
ENV KEELMQ_DATA=/var/lib/keelmq
ENTRYPOINT ["keelmq"]
