"""Create the environment of `make gpu`: `python gpu_environment.py DIRECTORY`.

It sees the packages of the interpreter that runs this script, whose PyTorch and Triton match the
driver, and adds only those that are missing. The source tree is linked, not installed, so the
interpreter may be older than the package requires.
"""

import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TEST_REQUIREMENTS = ["hypothesis", "pandas", "pytest", "pytest-xdist"]

directory = Path(sys.argv[1])
venv.create(directory, symlinks=True)
# `system_site_packages` would skip this interpreter's packages if it is a virtual environment.
packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)}))
(packages / "host.pth").write_text("\n".join([str(ROOT / "src"), *site.getsitepackages()]))

project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
requirements = project["dependencies"] + project["optional-dependencies"]["perceval"]
pip = [sys.executable, "-m", "pip", "--python", str(directory / "bin/python"), "install"]
pip += ["--quiet", "--only-binary", ":all:", "--retries", "1", "--timeout", "15"]
# MerLin caps torch and scikit-learn below current releases, but runs on them.
for arguments in (requirements + TEST_REQUIREMENTS, ["--no-deps", "merlinquantum"]):
    if subprocess.run(pip + arguments, check=False).returncode:
        print(
            "Installation failed; tests and benchmarks that need a missing package are skipped.\n"
            "Without a network, run: PIP_NO_INDEX=1 PIP_FIND_LINKS=WHEEL_DIRECTORY make gpu",
            file=sys.stderr,
        )
        break
