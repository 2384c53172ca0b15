"""The scripts repeat each other on purpose. These tests keep the copies equal."""

import ast
import difflib
import re
import sys
import tomllib
from pathlib import Path

import pytest
from project import (
    ALL_SCRIPTS,
    ROOT,
    baselines,
    ddpg,
    parallel,
    parametrize_scripts,
    rud_ddpg,
    rud_sac,
    rud_td3,
    td3,
)

from dev import release, sync
from rud_tools.runs import provenance, releases, scripts


def read_source(script):
    return Path(script.__file__).read_text()


def get_definition(script, name):
    (node,) = [node for node in ast.parse(read_source(script)).body if getattr(node, "name", None) == name]
    return read_source(script).splitlines()[node.lineno - 1 : node.end_lineno]


def diff_lines(first, second, *names):
    return list(difflib.unified_diff(first, second, *names, lineterm=""))


@pytest.mark.parametrize(("rud", "classical"), [(rud_td3, td3), (rud_ddpg, ddpg)], ids=["td3", "ddpg"])
def test_pair_differs_only_in_its_header_its_flag_and_its_loop(rud, classical):
    def rest(script):
        text = read_source(script).split('"""', 2)[2]
        text = re.sub(r'ALGORITHM = .*\n|    fixed_frames: .*\n.*"""\n', "", text)
        return re.sub(
            r"(?s)while global_step < .*?run\.end_iteration\(global_step\)", "", text, count=1
        ).splitlines()

    if lines := diff_lines(rest(rud), rest(classical), rud.__name__, classical.__name__):
        pytest.fail("\n".join(lines), pytrace=False)


@parametrize_scripts(*ALL_SCRIPTS)
def test_make_sync_would_change_nothing(script):
    if lines := diff_lines(
        read_source(script).splitlines(), sync.render_synced_source(Path(script.__file__)).splitlines()
    ):
        pytest.fail(
            "\n".join(["Edit the infrastructure in rud_td3_continuous.py, and run `make sync`.", *lines]), False
        )


def test_sync_replaces_infrastructure_and_keeps_algorithm_section(tmp_path):
    algorithm_section = read_source(td3).replace("nn.ReLU", "nn.ELU")
    (tmp_path / "mine.py").write_text(algorithm_section.replace("\nFORMAT_VERSION = 5", "\nFORMAT_VERSION = 7"))
    assert sync.render_synced_source(tmp_path / "mine.py") == algorithm_section


@parametrize_scripts(*ALL_SCRIPTS)
def test_released_script_is_in_list_of_releases(script):
    hint = "If the edit keeps the algorithm and its defaults, run `make release`. If not, make it a fork."
    assert provenance.compute_code_id(script.ALGORITHM, script.SCRIPT_SOURCE) == provenance.RELEASED, hint
    assert (
        provenance.resolve_code_id(script.ALGORITHM, scripts.hash_text(script.SCRIPT_SOURCE)[:12])
        == provenance.RELEASED
    ), hint
    assert Path(script.__file__) in sync.list_scripts()


def test_release_appends_new_algorithm_section_and_text_to_releases_and_drops_none(tmp_path):
    assert release.render_release_table(sync.list_scripts()) == Path(releases.__file__).read_text()
    edited = read_source(td3).replace("critic_optimizer", "q_optimizer")
    (tmp_path / "td3_continuous.py").write_text(edited)
    exec(release.render_release_table([tmp_path / "td3_continuous.py"]), names := {})
    new = [scripts.hash_algorithm(edited), scripts.hash_text(edited)[:12]]
    assert names["RELEASE_HASHES"] == releases.RELEASE_HASHES | {"td3": releases.RELEASE_HASHES["td3"] + new}


@parametrize_scripts(rud_ddpg, rud_sac, parallel, baselines)
def test_what_algorithm_sections_share_is_same_text(script):
    for name in ("Batch", "ReplayBuffer", "soft_update", "wrap_env"):
        assert get_definition(script, name) == get_definition(rud_td3, name)


def test_parallel_script_has_rud_td3s_agent():
    for name in ("create_mlp", "Actor", "Critic", "Agent", "compute_diagnostics"):
        assert get_definition(parallel, name) == get_definition(rud_td3, name)


def test_tools_for_stored_scripts_use_only_stable_names():
    stable_names = {"ALGORITHM", "MAY_CHANGE", "Args", "RunError", "make_env", "Agent"}
    for package in ("policy", "report", "sweep"):
        for path in (ROOT / "rud_tools" / package).glob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Attribute) and re.search(
                    r"\b(script|module)$", ast.unparse(node.value)
                ):
                    assert node.attr in stable_names, path


@parametrize_scripts(*ALL_SCRIPTS)
def test_no_private_function_of_pytorch_is_called(script):
    assert not re.findall(r"\b(?:torch|nn)(?:\.\w+)*\._[a-z]\w*", read_source(script))


@pytest.mark.parametrize(("first", "second"), [(rud_td3, rud_ddpg), (td3, ddpg), (rud_td3, rud_sac)])
def test_each_loop_is_td3s_but_for_reset_of_noise(first, second):
    loop = [line for line in get_definition(second, "train") if line.strip() != "agent.noise.reset()"]
    assert loop == get_definition(first, "train")


@parametrize_scripts(*ALL_SCRIPTS)
def test_script_imports_nothing_of_project_and_declares_what_it_needs(script):
    nodes = list(ast.walk(ast.parse(read_source(script))))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    outside = {name.split(".")[0] for name in names} - sys.stdlib_module_names
    assert outside == {"torch", "gymnasium", "mujoco", "numpy", "tyro", "tqdm", "filelock", "wandb"}

    block = re.search(r"(?s)# /// script\n(.*?)# ///", read_source(script))[1]
    inline = tomllib.loads(re.sub(r"(?m)^# ", "", block))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert inline == {key: project[key] for key in ("requires-python", "dependencies")}
