"""For studies of many runs: finds a script, and finishes a run of it."""

import importlib
import shlex
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import dg_common as dg

SCRIPT_DIRECTORY = Path(dg.__file__).parent


def find_script(name: str) -> Path:
    """`name` is a path, or the name of one of our scripts or examples."""
    file = Path(name).with_suffix(".py")
    for path in (file, SCRIPT_DIRECTORY / file, SCRIPT_DIRECTORY / "examples" / file):
        if path.is_file():
            return path.resolve()
    raise dg.InputError(f"there is no script {file}")


def import_script(run_directory: Path) -> ModuleType:
    """Import the script that made a run."""
    path = find_script(dg.read_run_metadata(run_directory)["script"])
    sys.path.append(str(path.parent))
    return importlib.import_module(path.stem)


def complete_run(script: str, flags: list[str], directory: Path, dry_run: bool) -> Path:
    """Start or resume the run. The script refuses flags that contradict it, and leaves a finished run as it is."""
    flags = [*flags, "--out", str(directory)]
    if (directory / "config.json").exists():
        named = {word.partition("=")[0].removeprefix("--").replace("-", "_") for word in flags}
        named |= {name.removeprefix("no_") for name in named}
        if missing := set(dg.read_run_metadata(directory)["given"]) - named - set(dg.ENVIRONMENT_SETTINGS):
            raise dg.InputError(f"{directory} was made with {dg.format_flag(min(missing))}; give it, or another --out")
        flags.append("--resume")
    command = [str(find_script(script)), *flags]
    if not (directory / "metrics.json").exists():
        print("python", shlex.join(command), file=sys.stdout if dry_run else sys.stderr, flush=True)
    if not dry_run and subprocess.run([sys.executable, *command], stdout=2).returncode:
        raise dg.InputError(f"{directory} did not finish; the same command continues it")
    return directory
