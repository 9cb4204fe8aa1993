import pytest

from lightloom.cli import main


@pytest.fixture
def run_command(capsys):
    """Run a command that must succeed, and return its captured output."""

    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert status == 0, output.err
        return output

    return run


@pytest.fixture
def get_error(capsys):
    """Run a command that must fail before any output, and return its one line of error."""

    def run(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) != 0
        out, err = capsys.readouterr()
        assert out == ""
        (line,) = err.splitlines()
        assert line.startswith("error: ")
        return line

    return run
