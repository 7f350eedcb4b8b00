from pathlib import Path

from ..support import python


def test_importing_and_using_the_library_changes_nothing_of_the_hosts(ipc_directory):
    result = python(Path(__file__).with_name("guest.py"), cwd=ipc_directory)
    assert result.stdout == "unchanged\n"
    assert result.stderr == ""
