import pytest


def test_both_sides_of_a_fork_send_everything_once(run, stored):
    run("""
        producer = connect().producer(linger=20)
        producer.enqueue(topic, "flushed")
        producer.flush()
        for _ in range(100):
            producer.enqueue(topic, "buffered")
        child = os.fork()
        for number in range(500):
            producer.enqueue(topic, f"{'parent' if child else 'child'} {number}")
        if child:
            assert os.waitpid(child, 0)[1] == 0
    """)
    texts = stored()
    assert len(texts) == 1101
    assert texts.count("buffered") == 100
    for side in "parent", "child":
        assert [it for it in texts if side in it] == [f"{side} {n}" for n in range(500)]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_a_multiprocessing_child_flushes_when_its_threads_end(run, stored, method):
    run(f"""
        import multiprocessing
        producer = connect().producer(linger=20)

        def late():
            threading.main_thread().join()
            producer.enqueue(topic, "thread")

        def work(threaded):
            producer.enqueue(topic, "child")
            if threaded:
                threading.Thread(target=late).start()

        if __name__ == "__main__":
            producer.enqueue(topic, "parent")
            for threaded in False, True:
                context = multiprocessing.get_context({method!r})
                child = context.Process(target=work, args=[threaded])
                child.start()
                child.join()
    """)
    assert sorted(stored()) == ["child", "child", "parent", "thread"]


def test_forks_amid_other_threads_calls(run, stored):
    output = run("""
        import itertools
        mq = connect()
        producer, done, numbers = mq.producer(), threading.Event(), itertools.count()

        def keep_busy():
            while not done.is_set():
                producer.enqueue(topic, str(next(numbers)))
                producer.send(topic, str(next(numbers)))

        threads = [threading.Thread(target=keep_busy) for _ in range(2)]
        for thread in threads:
            thread.start()
        for _ in range(15):
            if not (child := os.fork()):
                mq.producer().send(topic, "child")
                mq.close()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        for thread in threads:
            thread.join()
        print(next(numbers))
    """)
    assert sorted(stored()) == sorted([*map(str, range(int(output))), *["child"] * 15])


def test_a_fork_while_another_thread_makes_the_clients_loop(run, stored):
    run("""
        import socket
        producer, socketpair = connect().producer(), socket.socketpair
        halfway, forked = threading.Event(), threading.Event()

        def pause_once():
            socket.socketpair = socketpair
            halfway.set()
            forked.wait()
            return socketpair()

        socket.socketpair = pause_once
        thread = threading.Thread(target=producer.send, args=[topic, "parent"])
        thread.start()
        halfway.wait()
        if not (child := os.fork()):
            producer.send(topic, "child")
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        forked.set()
        thread.join()
    """)
    assert stored() == ["child", "parent"]


def test_a_child_does_not_keep_its_killed_parent_in_the_group(mq, topic, fill, script):
    fill(3)
    parent = script("""
        consumer = connect().consumer(topic, group=topic, session_timeout=300)
        next(consumer)
        if os.fork() == 0:
            print("forked")
            print(input())
            os._exit(0)
        signal.pause()
    """)
    try:
        assert parent.stdout.readline() == "forked\n"
        with mq.consumer(topic, group=topic) as heir:
            parent.kill()
            assert heir.poll(timeout=20)[0].offset == 0
    finally:
        output = parent.communicate("alive\n", timeout=20)[0]
    assert output == "alive\n"


def test_a_started_consumer_stays_with_the_parent(run, fill, committed):
    fill(10)
    run("""
        mq = connect()
        unstarted = mq.consumer(topic)
        with mq.consumer(topic, group=topic) as consumer:
            next(consumer)
            if not (child := os.fork()):
                for call in consumer.__next__, consumer.poll, consumer.commit:
                    try:
                        sys.exit(f"it gave {call()}")
                    except Closed as error:
                        assert "before a fork" in str(error)
                consumer.stop()
                assert next(unstarted).offset == 0
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            assert [next(consumer).offset for _ in range(3)] == [1, 2, 3]
    """)
    assert committed() == 3


def test_a_fork_that_runs_no_hooks_is_noticed(run, stored):
    source = """
        producer = connect().producer()
        producer.send(topic, "parent")
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            producer.enqueue(topic, "child")
    """
    run(source, first="import os, asyncio; os.register_at_fork = lambda **_: None")
    assert stored() == ["parent", "child"]


@pytest.mark.slow
@pytest.mark.parametrize("kernel_wipes", [True, False])
def test_a_fork_that_runs_no_hooks_is_noticed_while_the_queue_is_awake(run, stored, kernel_wipes):
    source = f"""
        from keelmq.client.blocking._runtime import flag
        if not {kernel_wipes}:
            flag._MADV_WIPEONFORK = -1
        entered, forked = threading.Event(), threading.Event()

        def partitioner(key, queues):
            if key == "holds the loop":
                entered.set()
                forked.wait()

        producer = connect().producer(partitioner=partitioner)
        producer.send(topic, "first")
        producer.enqueue(topic, "parent", key="holds the loop")
        entered.wait()
        if child := os.fork():
            forked.set()
            assert os.waitpid(child, 0)[1] == 0
        else:
            producer.enqueue(topic, "child")
            producer.flush()
    """
    run(source, first="import os, asyncio; os.register_at_fork = lambda **_: None")
    assert sorted(stored()) == ["child", "first", "parent"]
