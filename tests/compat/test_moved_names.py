import ast
import re
import sys

import pytest
import torch

import fsdp_factory
from fsdp_factory._base.compat import names
from fsdp_factory._base.compat.torch_backports import BACKPORTS_FSDP
from fsdp_factory.parallel.compile import check_compiler
from ..support.launch import ROOT, launch
from ..support.parity import create
from ..support.releases import HAS_TRAINERS


def test_every_name_is_there():
    applies = {"backports": BACKPORTS_FSDP, "trainer": HAS_TRAINERS}
    names.require_names(*(group for group in names.table() if applies.get(group, True)))


def test_the_table_lists_every_private_name_that_we_use():
    listed = set(re.findall(r"\w+", repr(names.table())))
    used = set()
    for file in (ROOT / "fsdp_factory/_base/compat").glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                used.add(node.attr)
            elif isinstance(node, ast.Constant) and str(node.value).isidentifier():
                used.add(str(node.value))
    assert {name for name in used - listed if re.match("_[^_]", name)} == {
        "_actions",  # argparse's
        *("_metrics", "_total_train_tokens"),  # SFTTrainer's tallies, read only where it has them
        *("_member_map_", "_member_names_", "_value2member_map_"),  # enum's
        *(
            "_active_adapter",
            "_disable_adapters",
            "_forward_redirection",
            "_iter_named_params",
        ),  # of PEFT and TRL, which may be absent
        "_apply_post_expert_norm",  # asked only of experts that say that they have it
    }


def _create_without(path, *gone):
    with pytest.MonkeyPatch.context() as patch:
        for name in gone:
            patch.delattr(name)
        create(path)


@pytest.mark.parametrize(
    "gone",
    [
        ["torch.distributed.fsdp.FSDPModule._get_fsdp_state"],
        ["torch.distributed.distributed_c10d._get_default_store"],
        [f"transformers.modeling_utils.PreTrainedModel.{n}" for n in ("_from_config", "_no_split_modules")],
    ],
)
def test_create_names_all_that_moved(ranks, checkpoint, gone):
    package = sys.modules[gone[0].partition(".")[0]]
    for message in ranks(2).refusals(names.MovedName, _create_without, checkpoint("llama"), *gone):
        assert (
            f"{package.__name__} {package.__version__}, where it does not find {', '.join(gone)}." in message
        )
        assert f"Install '{package.__name__}>=" in message


def _use_without(path, gone, optimization):
    check_compiler.cache_clear()  # these ranks may have compiled for another test
    with pytest.MonkeyPatch.context() as patch:
        table = names.table()
        patch.setattr(names, "table", lambda: table | {"compiler": {"torch": [gone]}})
        create(path, None, optimization)


def test_a_name_that_one_feature_needs_refuses_that_feature_alone(ranks, checkpoint):
    arguments = checkpoint("llama"), "_gone"
    ranks(2).run(_use_without, *arguments, {})
    for message in ranks(2).refusals(names.MovedName, _use_without, *arguments, {"compile": True}):
        assert message.startswith("fsdp-factory's compile cannot work with torch")


def test_a_renamed_attribute_of_instances_and_a_moved_module(monkeypatch):
    table = {"torch": {"torch.optim.lr_scheduler": ["._last_lr", "._last_l"], "torch.optim.gone.too": []}}
    monkeypatch.setattr(names, "table", lambda: table)
    with pytest.raises(ImportError, match=r"find torch.optim.lr_scheduler._last_l, torch.optim.gone.too\. "):
        names.require_names("torch")


def test_another_import_error_is_left_as_it_is(monkeypatch):
    monkeypatch.setitem(fsdp_factory._HOMES, "plan", ".nowhere")
    with pytest.raises(ModuleNotFoundError, match="nowhere"):
        fsdp_factory.__getattr__("plan")


@pytest.mark.slow
def test_a_name_that_breaks_our_import(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import transformers.modeling_utils, transformers.initialization as module\n"
        "del module.meta_device_safe_creation_ops\n"
        "from fsdp_factory import ModelFactory\n"
    )
    *_, last_line = (
        line for line in launch(script).stderr.splitlines() if re.match(r"[\w.]+(Error|Name): ", line)
    )
    assert "does not find transformers.initialization.meta_device_safe_creation_ops. Install" in last_line
    assert torch.__version__ not in last_line
