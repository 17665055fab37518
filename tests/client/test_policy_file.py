"""What a policy file may say, and how a mistake in it is named."""

import pytest

from certmark import InputError, Policy

POLICY = """\
[model]
architecture = "cnn"
mean = [
    0.5,
]

[[check]]
kind = "certify_inputs"
dataset = "test"
epsilon = 0.1
require = { accuracy = 0.9 }

[[check]]  # The same field names again, so that only the line tells the two apart.
kind = "certify_watermark"
triggers = "mine"
method = "mollifier"
noise_std = 0.3
require = { ownership_radius = 0.5 }

[mlflow]
alias = "certified"
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "policy.toml").write_bytes(text.encode(encoding))
        return Policy.load(tmp_path / "policy.toml")

    return load


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("old", "new", "line", "said"),
    [
        ("architecture", "architecure", 2, "nearest valid field is `architecture`"),
        ("mean", "means", 3, "nearest valid field is `mean`"),
        ("[[check]]\n", "[[checks]]\n", 7, "nearest valid field is `check`"),
        ('kind = "certify_w', 'knid = "certify_w', 14, "nearest valid field is `kind`"),
        ("triggers", "Triggers", 15, "nearest valid field is `triggers`"),
        ("noise_std", "noise-std", 17, "nearest valid field is `noise_std`"),
        ("ownership_radius", "owner_radius", 18, "nearest valid field is `ownership_radius`"),
        ("alias", "aliass", 21, "nearest valid field is `alias`"),
        ('"mine"', '{ nmae = "mine" }', 15, "nearest valid field is `name`"),
        ("noise_std = 0.3", "accuracy = 0.9", 17, "goes in a check's `require"),
        ("certify_watermark", "certify-watermark", 14, "Did you mean `certify_watermark`?"),
        ("mollifier", "molifier", 16, "Did you mean `mollifier`?"),
        ("accuracy = 0.9", "accuracy = 90", 11, "less than or equal to 1"),
        ("0.3", "0,3", 17, "not valid TOML"),
        ('"mine"', "“mine”", 15, "straight quotes"),
        ('"certified"', '"latest"', 21, "MLflow keeps `latest`"),
        ("certify_watermark", "embed", 14, "certify_watermark or certify_inputs"),
        ("require = { ownership_radius = 0.5 }", "", 13, "no `require`"),
        ("require = { accuracy = 0.9 }", "", 7, "no `require`"),
        ("{ ownership_radius = 0.5 }", "{}", 18, "give `accuracy` with a radius"),
        ("ownership_radius = 0.5", "ownership_radius = false", 18, "takes a number"),
        ("noise_std = 0.3", "noise_std =\N{NBSP}0.3", 17, "no-break spaces"),
        ("mollifier", "approximate", 16, "an estimate"),
        ("noise_std = 0.3", "seed = 1", 17, "a replay"),
        ("noise_std = 0.3", "sampler = 1", 17, "a replay"),
        ("noise_std = 0.3", 'model = "another"', 17, "names no `model`"),
        ("noise_std = 0.3", 'allow_uploaded_labels = "no"', 17, "boolean"),
    ],
)
def test_a_refusal_names_its_line_and_its_cause(load, newline, old, new, line, said):
    with pytest.raises(InputError, match=rf"line {line}\b") as refusal:
        load(POLICY.replace(old, new).replace("\n", newline))
    assert said in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "encoding", "said"),
    [
        ("", "utf-8", "no check"),
        ('[check]\nkind = "certify_inputs"', "utf-8", r"with \[\[check\]\]"),
        (POLICY, "utf-16", "Save it as UTF-8"),
        ("#" * 70_000, "utf-8", "the limit for a policy"),
    ],
    ids=["empty", "one-table", "utf-16", "huge"],
)
def test_what_is_no_policy_is_refused(load, text, encoding, said):
    with pytest.raises(InputError, match=said):
        load(text, encoding)


def test_the_digest_follows_what_is_asked_and_not_how_it_was_saved(load):
    usual = load(POLICY).digest
    assert load(f"# A remark.\n{POLICY}".replace("\n", "\r\n"), "utf-8-sig").digest == usual
    assert load(POLICY.replace('method = "mollifier"', "norm = 2")).digest == usual
    assert load(POLICY.replace('method = "mollifier"', 'name = "ours"')).digest == usual
    assert load(POLICY.replace("0.5 }", "0.4 }")).digest != usual
    assert load(POLICY.replace('"mine"', '"yours"')).digest != usual


@pytest.mark.parametrize("more", ["", "take_back_revoked = true"])
def test_taking_back_leaves_the_released_digest_so_that_nothing_is_gated_again(load, more):
    policy = load(POLICY + more)
    assert policy.mlflow.take_back_revoked == bool(more)
    assert policy.digest == "f6554869af7d03ef9b2571378342d2122c2db8643e6f807c8d1a13a3278082f2"
