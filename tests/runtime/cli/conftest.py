import pytest

from tallyrt.cli import main
from tests.support.fake_counter import FakeCounter


@pytest.fixture
def run_count(tmp_path, monkeypatch, capsys):
    """Runs `tallyrt count` in this process with a fake counter, and returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(arguments, counter=None):
        monkeypatch.setattr("tallyrt.cli.count.load_counter", lambda _: counter or FakeCounter())
        return main(["count", "--model", ".", *arguments.split()]), *capsys.readouterr()

    return run
