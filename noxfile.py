"""Project tasks. They run in the current environment, which `./dev` sets up."""

import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "test"]

ROOT = Path(__file__).parent
TWO_RANKS = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")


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
