"""Install Tropism into new venvs outside the checkout, from a built wheel and from a git URL, and use it there.

By default nothing large is downloaded. A new venv gets links to the packages that Tropism declares, and to theirs,
from the venv that runs this. Nothing else is visible, so an undeclared import fails as it would for a user. The main
job runs once, from the wheel made read-only.

With --thorough, pip fetches the dependencies itself, and the main job also runs from the writable wheel, from the git
URL, and with a read-only home folder.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
GIT_URL = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pips insist on a host
EXTRA = "mujoco"  # for the arm
MARK = 475

INSPECT = """
import sys, gymnasium, tropism
from importlib.util import find_spec
from tropism.runs import presets

assert tropism.__file__.startswith(sys.prefix), tropism.__file__
assert not any(map(find_spec, ["pytest", "optuna", "onnx", "ray", "pygame"])), "the venv is not clean"
assert presets.matching({"algo": "ppo", "recurrent": True}), "the presets are missing"
arm = gymnasium.make("tropism/Reach-v0")
arm.reset(seed=0)
arm.step(arm.action_space.sample())
"""


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode != status:
        sys.exit(f"{' '.join(done.args)}\nexited with {done.returncode}, not {status}:\n{done.stdout}{done.stderr}")
    return done


def needed(requirements, extras=(), seen=None):
    """The installed distributions that some requirements lead to."""
    seen = set() if seen is None else seen
    for wanted in map(Requirement, requirements):
        applies = not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and (key := (wanted.name, frozenset(wanted.extras))) not in seen:
            seen.add(key)
            yield (found := distribution(wanted.name))
            yield from needed(found.requires or (), wanted.extras, seen)


class Install:
    def __init__(self, folder, source, fetch):
        self.venv, self.home, self.prefix = folder / "venv", folder / "home", []
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": self.venv}))
        self.home.mkdir(parents=True)
        venv.create(self.venv, symlinks=True)
        pip = sys.executable, "-m", "pip", "--python", self.venv / "bin/python"
        if not fetch:
            self.link_dependencies()
        options = ["-c", ROOT / "constraints.txt"] if fetch else ["--no-deps"]
        run(*pip, "install", *options, f"tropism[{EXTRA}] @ {source}", cwd=folder)
        run(*pip, "check", cwd=folder)

    def link_dependencies(self):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        for found in needed(project["dependencies"] + project["optional-dependencies"][EXTRA]):
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (self.packages / name).exists():
                    (self.packages / name).symlink_to(found.locate_file(name))

    def run(self, program, *words, **options):
        """Run one of the venv's programs, with nothing of this process's environment."""
        environment = {"PATH": os.defpath, "HOME": str(self.home)}
        return run(*self.prefix, self.venv / "bin" / program, *words, env=environment, **options)

    def inspect(self, files):
        if missing := [name for name in files if not (self.packages / name).is_file()]:
            sys.exit(f"The install lacks {', '.join(missing)}.")
        self.run("python", "-c", INSPECT, cwd=self.home)
        self.run("tropism", "--version", cwd=self.home)

    def main_job(self, name):
        with tempfile.TemporaryDirectory() as here:
            self.run("tropism", "train", "ppo", "CartPole-v1", "--stop-at", MARK, "--out", "run", cwd=here)
            score = json.loads(self.run("tropism", "eval", "run", "--json", cwd=here).stdout)["mean_return"]
            assert score > 400, f"{name}: the policy scores only {score}"
            self.run("tropism", "report", "run", cwd=here)
            assert "tropism[video]" in Path(here, "run/report.html").read_text(encoding="utf-8")
            refusal = self.run("tropism", "export", "run", "--onnx", "run.onnx", status=2, cwd=here).stderr
            assert "tropism[onnx]" in refusal, refusal
        print(f"{name}: trained to a mean return of {score:g}.", flush=True)

    @contextmanager
    def read_only(self, *folders):
        run("chmod", "-R", "a-w", *folders)
        self.prefix = ["unshare", "--user"] if os.geteuid() == 0 else []  # there, root has to heed permissions too
        try:
            for folder in (self.packages / "tropism/kernels", *folders):
                assert "denied" in run(*self.prefix, "env", "LC_ALL=C", "touch", folder / "probe", status=1).stderr
            yield
        finally:
            self.prefix = []
            run("chmod", "-R", "u+w", *folders)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--thorough", action="store_true")
    thorough = parser.parse_args().thorough
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD:src", cwd=ROOT).stdout.splitlines()
    files = [name for name in tracked if (ROOT / "src" / name).exists()]
    with tempfile.TemporaryDirectory(prefix="tropism-") as name:
        folder = Path(name)
        run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)  # by way of the source archive
        wheel = Install(folder / "wheel", next(folder.glob("*.whl")).as_uri(), fetch=thorough)
        with wheel.read_only(wheel.venv):
            wheel.inspect(files)
            wheel.main_job("The wheel, read-only")
        git = Install(folder / "git", GIT_URL, fetch=thorough)
        git.inspect(files)
        print("The git URL: installed whole.", flush=True)
        if thorough:
            with wheel.read_only(wheel.venv, wheel.home):
                wheel.main_job("The wheel, read-only, with a read-only home")
            wheel.main_job("The wheel")
            git.main_job("The git URL")


if __name__ == "__main__":
    main()
