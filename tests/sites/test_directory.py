import os

import pytest
from deployment_fixture import run_command

from fedmaf_flwr.site.directory import SiteDirectory


def create_site(deployment, *arguments, data=None):
    return run_command(
        *("site", "init", deployment.root / "new", "--data", data or deployment.root / "scans"),
        *("--invitation", deployment.hub / "invitation.toml", *arguments),
        status=2,
    )


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ((), "neither has a default"),
        (("--privacy", "none"), "neither has a default"),
        (("--validation", "keep"), "neither has a default"),
        (("--privacy", "patient", "--validation", "keep"), "Give a total epsilon"),
        (("--privacy", "patient", "--epsilon", "inf", "--validation", "keep"), "finite"),
    ],
)
def test_site_init_incomplete_policy_is_refused(deployment, choices, message):
    assert message in create_site(deployment, *choices)
    assert not (deployment.root / "new").exists()


def test_site_init_non_utf8_data_path_is_refused(deployment):
    (data := deployment.root / os.fsdecode(b"caf\xe9")).mkdir()
    output = create_site(deployment, "--privacy", "none", "--validation", "keep", data=data)
    assert "is not UTF-8" in output


def test_site_check_several_faults_gives_each_remedy(deployment):
    site = deployment.get_site("north")
    site.path.chmod(0o755)
    deployment.set_policy("north", fewest_patients=9)
    output = run_command("site", "check", site.path, status=2)
    assert "chmod 700" in output
    assert "lower fewest_patients" in output
    assert "the hub is running" in output
    assert "not tried admission" in output


def test_site_init_default_policy_requires_secure_aggregation(deployment):
    site = deployment.root / "new"
    run_command(
        *("site", "init", site, "--data", deployment.root / "scans", "--privacy", "none"),
        *("--invitation", deployment.hub / "invitation.toml", "--validation", "keep"),
    )
    policy = SiteDirectory(site).read_policy()
    assert not policy.allow_unmasked
    assert not policy.share_test_metrics


def test_site_pin_roster_prints_hub_fingerprints_and_needs_own_key(deployment):
    roster_file = deployment.hub / "roster.pub"
    fingerprints = run_command("hub", "roster", deployment.hub).partition("\n")[2]
    assert "SHA256:" in fingerprints
    assert fingerprints in run_command("site", "pin", deployment.root / "north", roster_file)
    unadmitted = deployment.create_site("unadmitted")
    assert "lacks this site's key" in run_command(
        "site", "pin", unadmitted.path, roster_file, status=2
    )


def test_site_check_roster_below_min_sites_warns(deployment):
    deployment.create_site("south")
    run_command("hub", "admit", deployment.hub, deployment.root / "south/site.pub")
    run_command("hub", "roster", deployment.hub)
    run_command("site", "pin", deployment.root / "north", deployment.hub / "roster.pub")
    output = run_command("site", "check", deployment.root / "north", status=2)
    assert "warning   roster" in output
    assert "min_sites = 3" in output
