"""The progress display."""

from types import SimpleNamespace

from lightloom import _progress
from lightloom._progress import ProgressDisplay


def test_a_log_gets_a_line_at_the_start_every_ten_seconds_and_at_the_end(capsys, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(_progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    with ProgressDisplay() as display:
        display.start("epoch", 10, completed=3)
        for _ in range(7):
            clock.seconds += 4
            display.advance("[red]\n")
    assert capsys.readouterr().err.splitlines() == [
        r"epoch 4/10  [red]\n  0:00:04 elapsed, 0:00:24 remaining",
        r"epoch 7/10  [red]\n  0:00:16 elapsed, 0:00:12 remaining",
        r"epoch 10/10  [red]\n  0:00:28 elapsed",
    ]


def test_a_terminal_gets_one_bar(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "80")
    status = "training loss 0.1234  test accuracy 91.20%"
    with ProgressDisplay() as display:
        display.start("epoch", 100)
        for _ in range(100):
            display.advance(status)
    err = capsys.readouterr().err
    assert "100/100" in err
    assert status in err
    assert err.count("\n") == 1
