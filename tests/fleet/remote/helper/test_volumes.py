import pytest

from swarmctl.fleet.remote.helper import volumes
from swarmctl.fleet.remote.helper.layout import Layout


@pytest.fixture
def layout(tmp_path, monkeypatch):
    monkeypatch.setattr(volumes, "FSTAB", tmp_path / "fstab")
    monkeypatch.setattr(volumes, "UNITS", tmp_path)
    layout = Layout("test")
    layout.data = tmp_path / "my disk/test"
    return layout


@pytest.mark.parametrize(
    ("file", "text", "is_missing"),
    [
        ("fstab", "/dev/sdb {}/my\\040disk ext4 nofail 0 0\n", True),
        ("fstab", "# caf\xe9\r\n\r\n  UUID=1\t{}/my\\040disk/test/\text4\tdefaults", True),
        ("fstab", "#/dev/sdb {}/my\\040disk ext4 nofail 0 0\n", False),
        ("fstab", "/dev/sda / ext4 defaults 0 1\n/dev/sdb {}/my ext4 nofail 0 0\n/swap none swap sw 0 0\n", False),
        ("data.mount", "[Mount]\r\nWhere={}/my disk\r\n", True),
    ],
)
def test_only_a_declared_volume_on_the_way_to_the_data_is_missed(tmp_path, layout, file, text, is_missing):
    (tmp_path / file).write_bytes(text.format(tmp_path).encode("latin-1"))
    assert bool(volumes.missing(layout)) == is_missing


def test_a_link_that_leads_nowhere_is_a_missing_volume(tmp_path, layout):
    layout.data.parent.symlink_to(tmp_path / "volume/swarms")
    assert volumes.missing(layout) == str(tmp_path / "volume/swarms")
