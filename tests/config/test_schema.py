import json
import subprocess
import sys

import pytest
import yaml
from jsonschema import Draft7Validator

from fsdp_factory import PlanError, load_arguments
from fsdp_factory.config.arguments import SECTIONS
from .test_files import FILES, MINDSPEED, written

MODEL = ["--model.model_name_or_path", "m"]


@pytest.fixture(scope="module")
def validator():
    code = (
        "import sys; sys.modules['torch'] = None; from fsdp_factory.toolkit.cli import main; main(['schema'])"
    )
    schema = json.loads(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout)
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


def test_every_field_is_described_and_takes_its_default(validator):
    for section in SECTIONS:
        described = validator.schema["properties"][section.section]["properties"]
        for name, field in section.model_fields.items():
            assert described[name]["description"] == field.description
            default = "m" if field.is_required() else field.get_default(call_default_factory=True)
            validator.validate({section.section: {name: default}})


@pytest.mark.parametrize(
    "text",
    [
        MINDSPEED,
        FILES["run.yaml"],
        "",
        "{$schema: schema.json, version: 1, optimization: null}",
        "parallel: {param_dtype: bfloat16, reduce_dtype: torch.float32, fsdp_modules: a, fsdp_size: None}",
        "parallel: {recompute: 'True', cpu_offload: 'no', tp_size: '2', timeout: 1e3}",
        "model: {quant_format: e5m2, peft_config: {r: 2}, hf_hub_token: x, om_hub_token: x, resize_vocab: 0}",
    ],
)
def test_what_loads_is_valid(validator, tmp_path, text):
    load_arguments(written(tmp_path, "run.yaml", text), MODEL)
    validator.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "paralel: {}",
        "version: 2",
        "parallel: {fsdp_sise: 2}",
        "model: {tp_size: 2}",
        "parallel: {tp_size: 0}",
        "parallel: {tp_size: true}",
        "parallel: {recompute: maybe}",
        "parallel: {param_dtype: fp8}",
        "parallel: {data_parallel_mode: ddp}",
        "training: {fix_router: true}",
        "optimization: {optimization_level: 3}",
    ],
)
def test_what_is_refused_is_invalid(validator, tmp_path, text):
    with pytest.raises(PlanError):
        load_arguments(written(tmp_path, "run.yaml", text), MODEL)
    assert not validator.is_valid(yaml.safe_load(text))
