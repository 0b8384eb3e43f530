"""`paceline chat`, through a pipe and at a terminal."""

import os
import pty
import signal
import subprocess

from tests.support.clusters import PACELINE, frozen_worker, wait_until
from tests.support.commands import run


def replies(client, *texts, system=()):
    history = list(system)
    for text in texts:
        history.append({"role": "user", "content": text})
        (choice,) = client.generate(history, max_tokens=6).choices
        history.append({"role": "assistant", "content": choice.text, "reasoning": choice.reasoning})
        yield choice.text + "\n"


def test_piped_turns_share_a_history_and_outlive_an_overflow(cluster):
    piped = "\ufeffHi\r\n\r\n" + "x" * 999 + "\nMore\n/clear\nMore\n/exit\nUnheard\n"
    flags = "--max-tokens", 6, "--system", "Be brief"
    result = run("chat", "--address", cluster.address, *flags, input=piped)
    system = [{"role": "system", "content": "Be brief"}]
    expected = list(replies(cluster.client, "Hi", "More", system=system))
    assert result.stdout == "".join([*expected, *replies(cluster.client, "More", system=system)])
    assert (result.returncode, result.stderr.count("That message was left out")) == (0, 1)


def test_ctrl_c_stops_a_reply_and_not_the_chat(cluster):
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        [PACELINE, "chat", "--address", cluster.address, "--max-tokens", "6"],
        stdin=terminal,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert "/clear" in process.stderr.readline()
            with frozen_worker(cluster):
                os.write(keyboard, b"Never answered\n")
                wait_until(lambda: cluster.metric("vllm:num_requests_running"))
                process.send_signal(signal.SIGINT)
                assert "(stopped)" in process.stderr.readline()
            os.write(keyboard, b"Hi\n\x04")
            printed, _ = process.communicate(timeout=60)
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    assert (process.returncode, printed) == (0, "\n" + next(replies(cluster.client, "Hi")))
    cluster.assert_clean()
