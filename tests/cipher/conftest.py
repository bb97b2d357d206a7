import io

import pytest

from evit_jax.cipher.keys import OwnerKey, save_key
from evit_jax.jpeg.folder import CHECKSUMS, DELETED, LABELS_AGREED, ORIGINS, SEALED_LABELS

RECORDS = {CHECKSUMS, DELETED, LABELS_AGREED, ORIGINS, SEALED_LABELS}


@pytest.fixture(scope="session")
def key():
    return OwnerKey(bytes(range(100, 132)))


@pytest.fixture(scope="session")
def key_file(tmp_path_factory, key):
    path = tmp_path_factory.mktemp("key") / "key"
    save_key(key, path)
    return path


@pytest.fixture
def run(evit, key_file):
    """Runs a command with the owner's key."""
    return lambda *arguments: evit(*arguments, "--key", key_file)


@pytest.fixture
def keyless(run):
    """Runs `encrypt` under the scheme `shuffled`, unless the flags name another."""
    return lambda *arguments: run("encrypt", "--scheme", "shuffled", *arguments)


@pytest.fixture
def cipher(tmp_path):
    return tmp_path / "cipher"


@pytest.fixture(scope="session")
def saved():
    def save(image, kind="JPEG", **options):
        image.save(buffer := io.BytesIO(), kind, **options)
        return buffer.getvalue()

    return save


@pytest.fixture(scope="session")
def jpegs(photo_folder):
    return [path.read_bytes() for path in sorted(photo_folder.rglob("*.jpg"))]


@pytest.fixture
def folder_of(tmp_path):
    """Writes files, given by relative path, into a folder of the test's."""

    def write(files, name="photos"):
        for path, data in files.items():
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_bytes(data)
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def contents():
    """Every file under a folder, hidden ones too but for a cipher folder's records, by relative path."""
    return lambda folder: {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and not RECORDS & {path.name, path.parent.name}
    }
