import sys
import textwrap

import pytest

from fsdp_factory import FeatureAdaptor
from fsdp_factory.features import patches, plugins


@pytest.fixture
def write(tmp_path, monkeypatch):
    """`write({path: text})` makes modules importable for one test, which leaves no patch behind."""

    def write_files(files):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(textwrap.dedent(text))
        monkeypatch.syspath_prepend(tmp_path)

    monkeypatch.setattr(plugins, "registered_features", {})
    yield write_files
    FeatureAdaptor.remove()
    patches._settle([])
    for name in [name for name in sys.modules if name.startswith("toy")]:
        del sys.modules[name]
