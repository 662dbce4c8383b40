import pytest


@pytest.fixture(autouse=True, scope="session")
def export_cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BLINDPROBE_CACHE", str(directory))
        yield directory
