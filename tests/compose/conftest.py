"""The images that all the tests on Docker share, since a build is costly."""

import pytest

from support.base_image import make_base_image
from support.compose import OWNER_LABEL, ROOT, own_name, remove_labelled, run


@pytest.fixture(scope="session")
def base_image(tmp_path_factory):
    """KeelMQ's image is built on it at once, so that Compose finds its layers in the cache."""
    run("docker", "info")
    tag = own_name()
    label = f"{OWNER_LABEL}={tag}"
    try:
        make_base_image(tag, label, tmp_path_factory.mktemp("base"))
        run("docker", "build", f"--tag={tag}-keelmq", f"--build-arg=BASE_IMAGE={tag}", ROOT)
        yield tag
    finally:
        remove_labelled(label)


@pytest.fixture(scope="session")
def image(base_image):
    return f"{base_image}-keelmq"
