"""The package, installed outside the checkout. Its dependencies come from the running Python."""

import shutil
import sys
import tomllib

from processes import SUBPROCESS_ENV, run_command
from project import ALL_SCRIPTS, ROOT, rud_td3
from run_files import read_eval_rows
from training import build_script_argv


def run_or_fail(*argv, **options):
    result = run_command(argv, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def list_modules(directory):
    return {path.relative_to(directory) for path in directory.rglob("*.py")}


def install_package(source, tmp_path):
    """Install from a wheel or from git, check the installed files, and return their directory."""
    copy, pip = tmp_path / "copy", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT / "rud_tools", copy / "rud_tools")
    for path in [
        *(script.__file__ for script in ALL_SCRIPTS),
        ROOT / "pyproject.toml",
        ROOT / "README.md",
        ROOT / "LICENSE",
    ]:
        shutil.copy(path, copy)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        run_or_fail(*pip, "wheel", *offline, copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for argv in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run_or_fail(*git, *argv)
        package = f"git+{copy.as_uri()}"
    run_or_fail(*pip, "install", *offline, "--target", "site", package)
    shutil.rmtree(copy)

    site = tmp_path / "site"
    assert not (site / "dev").exists()
    commands = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert {path.name for path in (site / "bin").iterdir()} == set(commands)
    assert {path.name for path in site.glob("*.py")} == {f"{script.__name__}.py" for script in ALL_SCRIPTS}
    assert list_modules(site / "rud_tools") == list_modules(ROOT / "rud_tools")
    return site


def test_install_from_git_has_all_modules_and_commands(tmp_path):
    install_package("git", tmp_path)


def test_installed_commands_run(tmp_path):
    site = install_package("wheel", tmp_path)
    installed = SUBPROCESS_ENV | {"PYTHONPATH": str(site)}
    run_or_fail(
        site / "bin" / "rud-td3",
        *build_script_argv(rud_td3, env_id="InvertedPendulum-v4", run_dir="run"),
        env=installed,
    )
    assert read_eval_rows(tmp_path / "run")[-1]["updates"] == "54"
    assert "report" in run_or_fail(site / "bin" / "rud-tools", "--help", env=installed)
    assert "1 finished" in run_or_fail(site / "bin" / "rud-tools", "status", "run", env=installed)
    assert "over 10 episodes" in run_or_fail(site / "bin" / "rud-tools", "enjoy", "run", env=installed)
    # This module is in the working directory, and not on PYTHONPATH.
    shutil.copy(ROOT / "tests" / "support" / "toy_envs.py", "my_envs.py")
    run_or_fail(site / "bin" / "rud-tools", "check", "my_envs:Reach-v0", env=installed)
