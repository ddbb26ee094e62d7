import logging

import pytest

from keelmq.client import Retry
from keelmq.protocol.limits import MAX_TRACEBACK_CHARACTERS
from support import eventually
from support.jobs import working

pytestmark = pytest.mark.slow


def decline(message):
    raise ValueError("\udc80 " + "𝄞" * int(message.body) + " declined")


@pytest.mark.parametrize("kind", ["ordinary", "shared"])
async def test_a_dead_letter_keeps_its_traceback_and_a_resend_drops_it(mq, kind, caplog):
    caplog.set_level(logging.ERROR, "keelmq.client")  # xdist cannot pass on a lone surrogate.
    seen_headers = []

    async def handle(message):
        seen_headers.append(message.headers)
        decline(message)

    async def letters(count):
        page = await mq.admin.list_dead_letters("g", include_resent=True)
        return len(page.letters) == count and page.letters

    await mq.admin.create_topic("t", queues=1)
    await mq.producer().send_batch("t", ["1"] + ["20000"] * 40, headers={"own": "1"})
    options = {"retry": Retry(attempts=1, keep_traceback=True)}
    if kind == "shared":
        consumer = mq.shared_consumer("t", group="g", retry=options.pop("retry"))
    else:
        consumer = mq.consumer("t", group="g")
    async with working(consumer, handle, concurrency=50, **options):
        await eventually(lambda: len(seen_headers) == 41)
        short, *long = sorted(await eventually(lambda: letters(41)), key=lambda it: it.offset)
        await mq.admin.resend_dead_letters("g", ids=[short.id])
        await eventually(lambda: letters(42))

    assert short.traceback.startswith("Traceback") and "in decline" in short.traceback
    assert short.traceback.endswith("ValueError: \\udc80 𝄞 declined\n")
    assert short.headers == seen_headers[-1] == {"own": "1"}
    for letter in long:
        assert len(letter.traceback) <= MAX_TRACEBACK_CHARACTERS
        assert "in decline" in letter.traceback and letter.traceback.endswith("declined\n")
