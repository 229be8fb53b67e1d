import subprocess
import sys

import pytest

from hcm_torch.files import remove_partial_files, write_atomically


def test_the_file_appears_only_when_it_is_complete(tmp_path):
    with write_atomically(path := tmp_path / "new" / ("a" * 255)) as partial:
        partial.write_text("complete")
        assert not path.exists()
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "complete"


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_a_failure_keeps_the_old_file(tmp_path, error_type):
    (path := tmp_path / "a.png").write_text("old")
    with pytest.raises(error_type), write_atomically(path) as partial:
        partial.write_text("half")
        raise error_type
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_partial_file_lacks_the_suffix_and_can_be_removed(tmp_path):
    script = "import os, sys, hcm_torch.files as f\nwith f.write_atomically(sys.argv[1]) as p: p.touch(); os._exit(0)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "masks/a.png"], check=True)
    (partial_path,) = (tmp_path / "masks").iterdir()
    assert ".png" not in partial_path.name
    (user_file := tmp_path / "masks/.mine.part").touch()
    remove_partial_files(tmp_path)
    assert list((tmp_path / "masks").iterdir()) == [user_file]
