"""Every *_continuous.py in the checkout, forks included. `-k NAME` chooses one."""

import conformance
import pytest
from project import OFF_POLICY_SCRIPTS, ROOT, parametrize_scripts


@pytest.mark.parametrize("check", conformance.CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("path", sorted(ROOT.glob("*_continuous.py")), ids=lambda path: path.stem)
def test_script_conforms(path, check, tmp_path):
    check(path, tmp_path)


@parametrize_scripts(*OFF_POLICY_SCRIPTS)
def test_released_script_updates_once_for_each_step_after_warm_up(script, tmp_path):
    assert conformance.check_update_count(script.__file__, tmp_path) == 60 - 6
