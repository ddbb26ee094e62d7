"""The page in headless Chromium. `CONSOLE_SCREENSHOTS=DIR` keeps a picture of each step."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.common import NoSuchElementException, StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from keelmq.client import Retry, connect
from support import eventually
from support.credentials import Credentials
from support.groups import LocalGroup, free_address
from support.jobs import receive, working

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
HOSTILE = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>\x1b[2J\u202egnp.exe"
SPELT_OUT = r"<img src=x onerror=alert(1)></pre><script>alert(2)</script>\u{1b}[2J\u{202e}gnp.exe"
TRACEBACK = "\n".join(
    ["Traceback (most recent call last):"]
    + [f'  File "shop.py", line {line}, in <module>\n    charge(order)' for line in range(30)]
    + ["CardError: declined"]
)
LOOK = """return [
  (document.querySelector("dialog[open]") ?? document.body).innerText,
  document.querySelectorAll("body :is(script, img, b, i):not(header *)").length,
]"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(300),
    pytest.mark.skipif(
        not (CHROMIUM and DRIVER) and not os.environ.get("CI"),
        reason="needs chromium and chromedriver on the PATH: see .ci/install-browser",
    ),
]


class Browser:
    """Selenium blocks, so each step runs on a thread while the cluster has the loop."""

    def __init__(self, driver):
        self.driver = driver
        self._log = []

    def log(self):
        self._log += self.driver.get_log("browser")
        return self._log

    async def open(self, url):
        seen = len(self.log())
        await asyncio.to_thread(self.driver.get, url)
        # Chromium drops its requests whenever another test adds a network to this machine.
        while "ERR_NETWORK_CHANGED" in str(self.log()[seen:]):
            print("the machine's network changed, so the page is loaded again")
            seen = len(self._log)
            await asyncio.to_thread(self.driver.refresh)

    async def click(self, label):
        within = "(//body | //dialog[@open])[last()]"
        path = f"{within}//*[self::a or self::button][.='{label}' and not(@hidden or @disabled)]"
        await self._until(lambda: self.driver.find_element(By.XPATH, path).click() or True, label)

    async def confirm(self, label, confirmation):
        await self.click(label)
        await self.click(confirmation)

    async def close_dialog(self):
        await self.click("Close")
        await self.has("body:not(:has(dialog))")

    async def retype(self, name, text):
        await self._until(lambda: self._field(name).clear() or True, name)
        await self.type(name, text)

    async def type(self, name, text):
        await self._until(lambda: self._field(name).send_keys(text) or True, name)

    async def choose(self, name, label):
        await self._until(
            lambda: Select(self._field(name)).select_by_visible_text(label) or 1, name
        )

    async def sees(self, *texts):
        def shows_them():
            text, injected = self.driver.execute_script(LOOK)
            assert injected == 0
            return all(it in text for it in texts)

        await self._until(shows_them, texts)
        if folder := os.environ.get("CONSOLE_SCREENSHOTS"):
            number = len(os.listdir(folder))
            await asyncio.to_thread(self.driver.save_screenshot, Path(folder, f"{number:02}.png"))

    async def run(self, script, *arguments):
        return await asyncio.to_thread(self.driver.execute_script, script, *arguments)

    async def has(self, selector):
        await self._until(lambda: self.driver.find_elements(By.CSS_SELECTOR, selector), selector)

    def _field(self, name):
        return self._scope().find_element(By.NAME, name)

    def _scope(self):
        return self.driver.find_elements(By.CSS_SELECTOR, "body, dialog[open]")[-1]

    async def _until(self, condition, what):
        passing = NoSuchElementException, StaleElementReferenceException
        wait = WebDriverWait(self.driver, 30, 0.05, passing)
        try:
            await asyncio.to_thread(wait.until, lambda _: condition())
        except Exception as error:
            raise AssertionError(f"no {what} in:\n{self._scope().text}\n{self.log()}") from error


@pytest.fixture(scope="module")
def driver():
    assert CHROMIUM and DRIVER, "run .ci/install-browser"
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for flag in (
        "--headless",
        "--no-sandbox",  # which root cannot have
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--window-size=1280,860",
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


@pytest.fixture
def browser(driver):
    browser = Browser(driver)
    yield browser
    driver.get("about:blank")
    # Script errors and breaches of the content security policy.
    assert [it for it in browser.log() if it["source"] != "network"] == []


async def test_every_page_and_action(browser, empty_cluster, visit, take, tmp_path):
    credentials = Credentials(tmp_path)
    await credentials.start(empty_cluster)
    await browser.open((await visit()).console.url)
    for token, outcome in (("wrong", "token is unknown"), (credentials.root, "Brokers up")):
        await browser.type("token", token)
        await browser.click("Sign in")
        await browser.sees(outcome)
    assert credentials.root not in browser.driver.current_url
    await browser.click("Cluster")
    await browser.sees("Healthy", "voter")
    await browser.click("Topics")
    await browser.sees("No topics yet")
    await browser.type("filter", "x\n")
    await browser.sees("No topic matches")

    async with connect(empty_cluster.address, client_id=HOSTILE, **credentials.client()) as mq:
        await mq.admin.create_topic("orders", queues=1)
        await mq.producer().send(
            "orders", HOSTILE, key=HOSTILE, tag="<i>tag", headers={"<b>": HOSTILE}
        )
        await send_and_find(browser)
        async with mq.consumer("orders", group="billing", auto_commit=False) as consumer:
            for message in await take(consumer, 2):
                await consumer.dead_letter(message, HOSTILE)
            await consumer.commit()
            await browser.click("Groups")
            await browser.sees("billing", "1 running")
            await browser.click("billing")
            await browser.sees("Owner", SPELT_OUT)
        await reset(browser, mq)
        await resend(browser, mq)

    await empty_cluster.stop(empty_cluster.broker)
    await browser.click("Cluster")
    await browser.sees("Down", "unreachable")
    await browser.click("Overview")
    await browser.sees("broker-a has no leader")
    await browser.click("Sign out")
    await browser.sees("needs a token")


async def send_and_find(browser):
    await browser.click("Topics")
    await browser.click("orders")
    await browser.sees("Next offset")
    await browser.click("Send a message")
    await browser.choose("encoding", "Hex")
    await browser.type("key", "order-17")
    await browser.type("body", "ff 00 1")
    await browser.confirm("Review", "Confirm send")
    await browser.sees("not hex")
    await browser.type("body", "b")
    await browser.confirm("Review", "Confirm send")
    await browser.sees("Stored in queue 0 at offset 1")
    await browser.has(".chart .line")
    await browser.click("Show it")
    await browser.sees("ff 00 1b", "Offsets 1 to 1")
    await browser.click("Older")
    await browser.sees("<img src=x", "Offsets 0 to 1")
    await browser.click("Open")
    await browser.sees(SPELT_OUT, "<i>tag", "<b>")
    await browser.close_dialog()
    await browser.click("Search")
    await browser.sees("Search by key")
    await browser.type("key", "order-17\n")
    await browser.sees("ff 00 1b", "1 message,")


async def reset(browser, mq):
    await browser.click("Reset offsets")
    await browser.click("Preview")
    await browser.sees("repeats 2 messages", "Nothing has changed yet")
    await browser.choose("position", "An offset")
    await browser.type("offset", "1")
    await browser.click("Preview")
    await browser.sees("repeats 1 message")
    assert (await mq.admin.describe_group("billing")).lag == 0
    await browser.click("Confirm reset")
    await browser.sees("Reset 1 queue")
    assert (await mq.admin.describe_group("billing")).lag == 1
    await browser.close_dialog()


async def resend(browser, mq):
    await browser.click("Dead letters")
    await browser.sees("order-17", "<img src=x")
    await browser.click("Open")
    await browser.sees("Error", SPELT_OUT)
    await browser.close_dialog()
    for label, left in (("Resend", 1), ("Resend all", 0)):
        await browser.click(label)
        await browser.click("Confirm resend")
        await browser.sees("Resent 1 message")
        assert len((await mq.admin.list_dead_letters("billing")).letters) == left
        await browser.close_dialog()
    await browser.sees("No dead letters")


async def test_a_shared_groups_jobs(browser, cluster, mq, visit):
    await mq.producer().send_batch("jobs", [b""] * 47)
    async with mq.shared_consumer("jobs", group="resize") as consumer:
        messages = await receive(consumer, 16)
        await consumer.dead_letter(messages.pop(), "no")
        for _ in range(2):
            await consumer.nack(messages.pop(), delay=600)
        await browser.open((await visit()).console.url)
        await browser.click("Groups")
        await browser.click("resize")
        await browser.sees(
            "Ready\n31", "Running\n13", "Waiting for a retry\n2", "Dead\n1", "Oldest job"
        )


async def test_a_topic_is_created_and_changed_only_once_confirmed(browser, cluster, mq, visit):
    await browser.open((await visit()).console.url + "/#/topics")
    await browser.click("Create a topic")
    await browser.type("name", "audit")
    await browser.type("retention", "2d")
    await browser.click("Review")
    await browser.sees("creates audit with 4 queues")
    assert await mq.admin.list_topics() == []
    await browser.click("Confirm creation")
    await browser.click("audit")

    await mq.producer().send_batch("audit", ["a", "b", "c"])
    await browser.click("Change")
    await browser.type("queues", "2")
    await browser.click("Review")
    await browser.sees("cannot be removed")
    await browser.retype("queues", "6")
    await browser.type("retention", "1ms")
    await browser.click("Review")
    await browser.sees("from 4 to 6 queues", "from 2d to 1ms", "deletes 3 messages")
    await browser.retype("retention", "1d")
    await browser.has("button.primary[hidden]")
    await browser.click("Review")
    await browser.sees("from 2d to 1d")
    assert [(it.queues, it.retention) for it in await mq.admin.list_topics()] == [(4, "2d")]
    await browser.click("Confirm change")
    await browser.sees("It now has 6 queues")
    assert [(it.queues, it.retention) for it in await mq.admin.list_topics()] == [(6, "1d")]


async def test_the_tail_pauses_and_json_keeps_every_digit(browser, cluster, mq, visit):
    await mq.producer().send("t", "first")
    await browser.open((await visit()).console.url + "/#/tail?topic=t")
    await browser.sees("live", "first")
    await browser.click("Pause")
    await browser.sees("paused")
    body = r'{"id":12345678901234567891,"id":1.10e400,"a":[[],{}, "<b>\",:{"],"":"' + '\u202e"}'
    await mq.producer().send("t", body)
    await browser.run("return new Promise((resolve) => setTimeout(resolve, 1500))")  # One poll.
    await browser.sees("The newest 1 message.")
    await browser.click("Resume")
    await browser.sees("The newest 2 messages.")
    await browser.click("Open")
    await browser.sees(
        '{\n  "id": 12345678901234567891,\n  "id": 1.10e400,\n  "a": [\n    [],\n    {},\n'
        '    "<b>\\",:{"\n  ],\n  "": "\\u{202e}"\n}'
    )
    await browser.click("Show as sent")
    await browser.sees(body[:50])
    unformatted = ['{"a": 1', "7", "null", "[" * 9000 + "]" * 9000]
    script = "return import('./json.js').then((it) => arguments[0].map(it.formatJson))"
    assert await browser.run(script, unformatted) == [None] * 4


async def test_failed_work_is_shown_retried_and_dismissed(browser, cluster, mq, visit):
    attempts = []

    async def handle(message):
        attempts.append(message.attempt)
        if message.attempt == 1:
            raise ValueError("not yet")

    await mq.admin.create_topic("orders", queues=1)
    sent = await mq.producer().send("orders", "x", key=HOSTILE)
    async with mq.shared_consumer("orders", group="audit") as consumer:
        await consumer.dead_letter(*await receive(consumer, 1), TRACEBACK)
    url = (await visit()).console.url
    consumer = mq.consumer("orders", group="billing")
    async with working(consumer, handle, retry=Retry(delays=[600])):
        await browser.open(f"{url}/#/group?name=billing")
        await browser.sees("Outstanding\n1", "Lag\n0", "Parked for a retry\n1")
        await browser.click("Retries")
        await browser.click(sent.id)
        await browser.click("Open")
        await browser.sees("waiting for attempt 2", "dead-lettered after 1 attempt", TRACEBACK)
        await browser.close_dialog()
        await browser.click("Waiting")
        await browser.click("Retry now")
        await browser.sees("becomes due")
        assert attempts == [1]
        await browser.click("Confirm retry")
        await browser.sees("Made 1 message due")
        await eventually(lambda: attempts == [1, 2])
        await browser.close_dialog()

    await browser.click("Overview")
    await browser.click("audit has 1 dead letter")
    await browser.sees("CardError: declined")
    await browser.click("Open")
    await browser.sees(TRACEBACK)
    await browser.close_dialog()
    await browser.confirm("Dismiss", "Confirm dismissal")
    await browser.sees("Dismissed 1 message")
    assert (await mq.admin.describe_group("audit")).dead == 0
    await browser.close_dialog()
    await browser.open(f"{url}/#/search?id={sent.id}&topic=orders&run=1")
    await browser.click("Open")
    await browser.sees("billing\ndelivered", "It was dismissed")


async def test_the_delayed_message_that_is_shown_is_the_one_cancelled(browser, cluster, mq, visit):
    kept = await mq.producer().send("t", "x", key="kept", delay=900)
    url = (await visit()).console.url
    await browser.open(f"{url}/#/waiting?show=delayed")
    await browser.sees("kept")
    # This one takes over the first row, with its button.
    sooner = await mq.producer().send("t", "x", key="sooner", delay=600)
    await browser.sees("sooner")
    await browser.confirm("Cancel", "Confirm cancellation")
    await browser.sees(sooner.id, "It is cancelled")
    assert [it.id for it in (await mq.admin.list_delayed()).messages] == [kept.id]
    await browser.open(f"{url}/#/search?id={sooner.id}&run=1")
    await browser.sees("cancelled", "1 message,")

    async def check(message):
        return None

    async with mq.producer(group="shop", check=check).transaction("t", "x", key=HOSTILE):
        await browser.click("Waiting")
        await browser.click("Transactions")
        await browser.sees("shop", "<img src=x")


async def test_replicas_show_their_membership_and_what_ails_them(browser, empty_cluster, visit):
    group = await LocalGroup.start(empty_cluster, 3, "raft")
    joining = {"name": "broker-a", "replication": "raft", "join": True}
    await empty_cluster.add_broker(id=3, listen=free_address(), **joining)
    await browser.open((await visit()).console.url + "/#/cluster")
    await browser.sees("leader", "follower", "voter", "outside", "in sync")
    await group.stop(2)
    await browser.click("Overview")
    await browser.sees("replica 2 is unreachable", "broker-a replica 3")
    assert browser.driver.title.startswith("(")
