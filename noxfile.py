"""Project tasks. They run in the current environment, which `./dev` sets up."""

import os
import sys
import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "test"]

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the tests' many processes compiles anew

ROOT = Path(__file__).parent
TWO_RANKS = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
RANGED = ("torch", "transformers")
UNPINNED = (*RANGED, "huggingface_hub", "torch-npu")
ENDS = ("oldest", "newest")
TEST_TOOLS = ("hypothesis", "jsonschema", "nbclient", "pytest", "pytest-xdist", "setuptools")
BENCHMARKS = (
    "compare",
    "cells",
    "checkpoints",
    "data",
    "optimizers",
    "post_training",
    "prefixes",
    "qlora",
    "generation",
    "long_context",
    "low_precision",
    "mixers",
    "pipeline",
    "planner",
    "switches",
)


@nox.session
def example(session: nox.Session) -> None:
    """Fine-tune SmolLM2 on two ranks, in a loop of the example's own."""
    session.run("python", *TWO_RANKS, "examples/finetune.py", *session.posargs)


@nox.session
def train(session: nox.Session) -> None:
    """Run `fsdp-factory train`."""
    session.run("fsdp-factory", "train", *session.posargs)


@nox.session
def test(session: nox.Session) -> None:
    """Run the tests. Ranks wait for one another so much that two files at a time are faster than one."""
    session.run("pytest", "--numprocesses=2", "--dist=loadfile", *session.posargs)


@nox.session
def ascend(session: nox.Session) -> None:
    """Check our calls and a C++ op against the real torch_npu, which needs no NPU or CANN."""
    with tempfile.TemporaryDirectory() as folder:  # in the environment, it would break `import torch`
        options = ("--no-deps", "--target", folder, "--constraint", ROOT / "constraints.txt")
        session.run("python", "-m", "pip", "install", *options, "torch-npu", silent=True)
        session.run("pytest", "tests/ascend", *session.posargs, env={"TORCH_NPU_FOLDER": folder})


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual as a site, in build/site. A broken link fails it."""
    session.run("mkdocs", "build", "--strict", "--site-dir", "build/site")


@nox.session
def versions(session: nox.Session) -> None:
    """Test beside the `oldest` torch and transformers, the `newest`, or both. The rest goes to pytest."""
    ends = [end for end in ENDS if end in session.posargs] or ENDS
    tests = [word for word in session.posargs if word not in ENDS] or ["tests/test_releases.py"]
    exchange = ("-m", "pytest", "--quiet", "tests/test_releases.py", "-k", "checkpoints_of_every_stack")
    with tempfile.TemporaryDirectory() as folder:
        shared, pythons = {"STACKS_CHECKPOINTS": f"{folder}/checkpoints"}, ["python"]
        session.run("python", *exchange, env=shared)
        for end in ends:
            python, own = _install_end(session, end, Path(folder, end))
            session.run(python, "-m", "pytest", *tests, env=shared | own)
            pythons.append(python)
        for python in pythons[:-1]:  # each loads what the later ones wrote
            session.run(python, *exchange, env=shared)


def _install_end(session: nox.Session, end: str, folder: Path) -> tuple[str, dict[str, str]]:
    """As a user would, torch and transformers first. Returns the environment's Python and variables."""
    project = nox.project.load_toml(ROOT / "pyproject.toml")["project"]
    ranged = [text for text in project["dependencies"] if text.partition(">")[0] in RANGED]
    python, pins = str(folder / "bin/python"), (ROOT / "constraints.txt").read_text().splitlines()
    session.run("uv", "venv", "--quiet", "--python", os.environ.get("PYTHON", sys.executable), folder)
    (others := folder / "others.txt").write_text(
        "\n".join(p for p in pins if p.partition("=")[0] not in UNPINNED)
    )
    install = ("uv", "pip", "install", "--quiet", "--python", python, "--constraint", others)

    def wanted(text: str) -> str:
        return text.partition(",")[0].replace(">=", "==") if end == "oldest" else text

    def installed() -> list[str]:
        listing = session.run("uv", "pip", "freeze", "--quiet", "--python", python, silent=True).split()
        return [pin for pin in listing if pin.partition("=")[0] in RANGED]

    session.run(*install, *map(wanted, ranged))
    session.log(theirs := installed())
    extras = "notebook,peft,torchao" + ",trl" * (end == "newest")
    session.run(*install, "--editable", f"{ROOT}[{extras}]", *TEST_TOOLS)
    if installed() != theirs:
        session.error("installing the package replaced torch or transformers")
    if end == "newest":
        return python, {}
    (torch_npu,) = project["optional-dependencies"]["npu"]
    session.run(*install, "--no-deps", "--target", folder / "npu", f"{wanted(torch_npu)}.0.*")
    return python, {"OLD_TORCH_NPU": str(folder / "npu")}


@nox.session
def sweep(session: nox.Session) -> None:
    """Verify every model type, or go on with that, and write the support table."""
    session.run("python", "-m", "sweep.run", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and layering."""
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def benchmark(session: nox.Session) -> None:
    """Measure time and memory beside peers. A first word names another benchmark than `compare`."""
    is_named = session.posargs and not session.posargs[0].startswith("-")
    name, *flags = session.posargs if is_named else (BENCHMARKS[0], *session.posargs)
    if name not in BENCHMARKS:
        session.error(f"there is no benchmark {name!r}. Name one of {', '.join(BENCHMARKS)}.")
    # Freed memory goes back at once, so that each side's peak is its own.
    environment = {"MALLOC_MMAP_THRESHOLD_": "16384"} if name == "switches" else {}
    session.run("python", f"benchmarks/{name}.py", *flags, env=environment)


@nox.session
def accelerator(session: nox.Session) -> None:
    """Check and time the package on this machine's accelerator, with --out DIR."""
    session.run("python", "benchmarks/accelerator.py", *session.posargs)


@nox.session
def install(session: nox.Session) -> None:
    """Install outside the checkout, from the git URL and from a wheel, and run the example with that."""
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("python", "-m", "build", "--wheel", "--outdir", "dist", ROOT, silent=True)
        session.run("python", "-m", "venv", "env")
        python, contents = Path(folder, "env/bin/python"), []
        for source in (f"git+{ROOT.as_uri()}", next(Path("dist").glob("*.whl"))):
            session.run(python, "-m", "pip", "uninstall", "--yes", "fsdp-factory", silent=True)
            options = ("--no-compile", "--constraint", ROOT / "constraints.txt")
            session.run(python, "-m", "pip", "install", *options, source, silent=True)
            files = Path("env").glob("lib/*/site-packages/fsdp_factory/**/*.*")
            contents.append({file: file.read_bytes() for file in files})
        if contents[0] != contents[1]:
            session.error("the wheel and the last commit have different files")
        session.run(python, *TWO_RANKS, ROOT / "examples/finetune.py", "--epochs=1", "--output=out")
        session.run(python.with_name("fsdp-factory"), "export", "--help", silent=True)
