"""Project tasks. They run in the current environment, which `./dev` sets up."""

import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "test"]

ROOT = Path(__file__).parent
TWO_RANKS = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
RANGED = ("torch=", "torch>", "transformers=", "transformers>")
CORE_TESTS = (
    *("tests/checkpoint", "tests/compat", "tests/formats", "tests/test_factory.py", "tests/test_parity.py"),
    *("tests/test_parity_context.py", "tests/test_parity_split.py", "tests/test_trainers.py"),
)


@nox.session
def example(session: nox.Session) -> None:
    """Fine-tune SmolLM2 on two ranks."""
    session.run("python", *TWO_RANKS, "examples/finetune.py", *session.posargs)


@nox.session
def test(session: nox.Session) -> None:
    """Run the tests."""
    session.run("pytest", *session.posargs)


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
    """Run the core tests on the oldest and on the newest torch and transformers that the metadata allows."""
    project = nox.project.load_toml(ROOT / "pyproject.toml")["project"]
    ranges = [text for text in project["dependencies"] if text.startswith(RANGED)]
    oldest = [text.partition(",")[0].replace(">=", "==") for text in ranges]
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    with tempfile.TemporaryDirectory() as folder:
        constraints, python, tested = Path(folder, "others.txt"), Path(folder, "env/bin/python"), []
        constraints.write_text("\n".join(pin for pin in pins if not pin.startswith(RANGED)))
        session.run("python", "-m", "venv", Path(folder, "env"))
        for wanted in (oldest, ranges):
            options = ("--upgrade", "--constraint", constraints, "--editable", f"{ROOT}[peft,torchao,trl]")
            session.run(
                python, "-m", "pip", "install", *options, *wanted, "pytest", "hypothesis", silent=True
            )
            installed = session.run(python, "-m", "pip", "freeze", silent=True).splitlines()
            found = ", ".join(pin for pin in installed if pin.startswith(RANGED))
            session.log(f"{found} again: the newest are the oldest" if found in tested else found)
            if found not in tested:
                session.run(python, "-m", "pytest", "--quick", *(session.posargs or CORE_TESTS))
            tested.append(found)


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
    """Measure time and memory beside transformers' own distributed loading."""
    session.run("python", "benchmarks/compare.py", *session.posargs)


@nox.session(name="benchmark-long")
def benchmark_long(session: nox.Session) -> None:
    """Measure context parallelism and packing on long rows."""
    session.run("python", "benchmarks/long_context.py", *session.posargs)


@nox.session(name="benchmark-save")
def benchmark_save(session: nox.Session) -> None:
    """Measure saving, loading and exporting a checkpoint."""
    session.run("python", "benchmarks/checkpoints.py", *session.posargs)


@nox.session(name="benchmark-kernels")
def benchmark_kernels(session: nox.Session) -> None:
    """Measure a step with each kernel switch, beside plain transformers."""
    session.run("python", "benchmarks/switches.py", *session.posargs, env={"MALLOC_MMAP_THRESHOLD_": "16384"})


@nox.session(name="benchmark-8bit")
def benchmark_8bit(session: nox.Session) -> None:
    """Fine-tune SmolLM2 with and without mxfp8, and plot the losses."""
    session.run("python", "benchmarks/low_precision.py", *session.posargs)


@nox.session(name="benchmark-planner")
def benchmark_planner(session: nox.Session) -> None:
    """Compare the planner's memory and ranking with real runs."""
    session.run("python", "benchmarks/planner.py", *session.posargs)


@nox.session(name="benchmark-notebook")
def benchmark_notebook(session: nox.Session) -> None:
    """Measure an empty cell on two ranks, beside ipyparallel."""
    session.run("python", "benchmarks/cells.py", *session.posargs)


@nox.session
def install(session: nox.Session) -> None:
    """Install outside the checkout, from a wheel and from the git URL, and run the example with each."""
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("python", "-m", "build", "--wheel", "--outdir", "dist", ROOT, silent=True)
        session.run("python", "-m", "venv", "env")
        python, outputs = Path(folder, "env/bin/python"), []
        for source in (next(Path("dist").glob("*.whl")), f"git+{ROOT.as_uri()}"):
            session.run(python, "-m", "pip", "uninstall", "--yes", "fsdp-factory", silent=True)
            session.run(
                python, "-m", "pip", "install", "--constraint", ROOT / "constraints.txt", source, silent=True
            )
            session.run(python, *TWO_RANKS, ROOT / "examples/finetune.py", "--epochs=1", "--output=out")
            session.run(python.with_name("fsdp-factory"), "export", "--help", silent=True)
            outputs.append(Path("out/model.safetensors").read_bytes())
        if outputs[0] != outputs[1]:
            session.error("the wheel and the last commit trained different weights")
