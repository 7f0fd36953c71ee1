"""What the command prints, where, and with which exit code."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import pytest
import typer

from bbda_cli import display
from bbda_cli.app import app
from tests.workflows import scenes
from tests.workflows.scenes import assert_refused

BBDA = Path(sysconfig.get_path("scripts"), "bbda")


def test_json_is_one_object_and_logs_are_plain_lines(cli, adapt, server, target, backbone):
    outcomes = [
        adapt("universal"),
        cli("eval", "--json"),
        cli("predict", "run", target, "--json"),
        cli("report", "--json"),
        cli("query", "--source-api", server.url, "--target-dir", target, "--json"),
        cli("embed", target, "--out", "e.npz", *backbone, "--json"),
        cli("train-source", "e.npz", "--epochs", 2, "--json"),
        cli("cache", "--json"),
    ]
    for outcome in outcomes:
        assert isinstance(outcome.json, dict)
        assert not {"\x1b", "\r"} & set(outcome.stdout + outcome.stderr)
    assert "Asking the black box: 24/24" in outcomes[0].stderr
    stored = json.loads(Path("run/run.json").read_text())
    assert outcomes[0].json == {"run": "run", **stored}


def test_what_a_python_source_prints_stays_out_of_the_json(adapt):
    Path("chatty_source.py").write_text(
        "from tests.workflows import scenes\n"
        "print('loading')\n"
        "def classify(image):\n"
        "    print('1/1 step')\n"
        "    return scenes.classify(image)\n"
    )
    outcome = adapt("iterlnl", source="python:chatty_source:classify")
    assert outcome.json["finished"]
    assert "1/1 step" in outcome.stderr


def test_exit_codes(cli, adapt, serve):
    assert cli("--version").exit_code == 0
    assert_refused(cli("adapt", "iterlnl"), "--target-dir")
    assert_refused(cli("adapt", "iterlnl", "--prototypes", 5), "No such option")
    assert_refused(cli("eval"), "No run was made")
    assert_refused(adapt("iterlnl", source=serve(lambda _: (404, "")).url), "404", exit_code=3)


def test_help_loads_no_torch():
    commands = [[name] for name in typer.main.get_command(app).commands]
    commands += [[], *(["adapt", method] for method in scenes.METHODS)]
    script = (
        "import sys; from bbda_cli.app import run\n"
        f"assert not any(run([*command, '--help']) for command in {commands})\n"
        "assert not {'torch', 'numpy', 'PIL'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--prototypes" in done.stdout


def test_the_installed_command_draws_bars_in_a_terminal(server, target, backbone):
    pty = pytest.importorskip("pty")
    where = ["--source-api", server.url, "--target-dir", target, "--concurrency", 1]
    command = [BBDA, "adapt", "iterlnl", *where, *backbone, "--epochs", 40, "--json"]
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=terminal, env=environment
    ) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how Linux says that the terminal has closed
            while chunk := os.read(screen, 65536):
                shown += chunk
        os.close(screen)
        result = json.load(process.stdout)
    assert process.returncode == 0
    assert scenes.accuracy(scenes.labels_of(result["run"])) == 1
    text = shown.decode()
    assert "Asking the black box" in text
    assert "━" in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l"), "The cursor stayed hidden."


def test_the_installed_predict_ends_with_its_output_and_its_cache_whole(adapt, target):
    adapt("iterlnl")
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [BBDA, "predict", "run", target, "--cache-dir", "new-cache"]
    first, second = (
        subprocess.run(command, capture_output=True, env=buffered, check=True) for _ in range(2)
    )
    assert first.stdout == second.stdout and len(first.stdout.splitlines()) == 25
    assert b"Embedding" in first.stderr and b"Embedding" not in second.stderr


def test_redirected_output_is_utf_8_whatever_the_code_page():
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "BBDA_CACHE_DIR": "写真"}
    done = subprocess.run([BBDA, "cache"], capture_output=True, env=environment, check=True)
    assert done.stdout.decode().startswith("写真")


@pytest.mark.parametrize("disguise", [ValueError, EOFError, BaseException])
def test_ctrl_c_is_an_interrupt_even_if_a_library_disguises_it(adapt, monkeypatch, disguise):
    def load_as_torch_does(file):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        raise disguise("could not determine the shape of object type")

    monkeypatch.setattr("bbda.models.weights.load_file", load_as_torch_does)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert_refused(adapt("iterlnl"), "Interrupted", exit_code=130)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)


def test_escape_codes_in_names_never_reach_the_terminal(cli, adapt, target, monkeypatch):
    adapt("iterlnl")
    Path("new").mkdir()
    scenes.scene("ring", 1).save("new/\x1b[2J.png")
    Path("new/\x1b]0;title\x07.png").write_text("no image")
    assert "\x1b[2J.png" in cli("predict", "run", "new").stdout, "A pipe gets the real name."
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    outcome = cli("predict", "run", "new")
    assert r"\x1b[2J.png" in outcome.stdout and r"\x1b]0;title\x07.png" in outcome.stderr
    assert "\x1b" not in outcome.stdout


def test_tables_spell_out_control_codes(capsys):
    display.print_table(["class\x1b[8m", "[red]"], [["\x9b2J\u202e", 1]])
    assert capsys.readouterr().out.split() == [r"class\x1b[8m", "[red]", r"\x9b2J\u202e", "1"]


def test_help_starts_with_adapt_and_shows_no_python_types(cli):
    page = cli("--help").stdout
    assert page.index(" adapt ") < page.index(" eval ")
    page += cli("adapt", "iterlnl", "--help").stdout + cli("predict", "--help").stdout
    assert "--force" in page and "<bool" not in page and "<list" not in page
