"""A model of a table, from the command line to a signed certificate, its report and a policy."""

import copy

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

from certmark import CheckError, JobFailedError, ModelOptions, check_certificate
from certmark_core.claims.inputs.statement import recheck
from support import servers
from support.onnx_text import save_onnx

NAMES = ("age", 'pay, "net"', "<b>flag</b>")
IN_DEVIATIONS = 'epsilon = 0.05\nunit = "std"'
POLICY = """
[model]
features = "train.csv"

[[check]]
kind = "certify_inputs"
dataset = "test.csv"
{}
require = {{ accuracy = 0.5 }}
"""


@pytest.fixture(scope="module")
def folder(embedded, tmp_path_factory):
    """`test.csv` holds the rows of `train.csv`, with the columns in another order."""
    folder, rng = tmp_path_factory.mktemp("table"), np.random.default_rng(0)
    x = np.c_[rng.integers(20, 80, 40), rng.integers(1000, 5000, 40), np.ones(40, int)]
    w = np.array([[0, 0.1], [0, -0.002], [0, 1.001]])
    save_onnx(folder / "m.onnx", "y = Gemm(x, w)", 3, 2, w=w)
    header = np.array(['"' + name.replace('"', '""') + '"' for name in (*NAMES, "label")])
    rows = np.c_[x, (x @ w).argmax(1)]
    for name, order in (("train.csv", [0, 1, 2, 3]), ("test.csv", [3, 2, 0, 1])):
        top = ",".join(header[order])
        np.savetxt(folder / name, rows[:, order], "%d", ",", header=top, comments="")
    (folder / "key.pem").write_bytes(embedded.client.public_keys())
    return folder


@pytest.fixture(scope="module")
def certified(embedded, folder):
    flags = "--features train.csv --epsilon 0.05 --unit std --require-accuracy 0.5 --out c.json"
    done = embedded.command("certify-inputs", "m.onnx", "test.csv", *flags.split(), cwd=folder)
    assert done.returncode == 0, done.stderr
    return " ".join(done.stdout.split())


@pytest.fixture(scope="module")
def signed(folder, certified):
    envelope, keys = (folder / "c.json").read_bytes(), (folder / "key.pem").read_bytes()
    return check_certificate(envelope, keys).statement.predicate


def check(folder, certificate, policy):
    flags = "--policy", policy, "--model", "m.onnx", "--public-key", "key.pem"
    return servers.command("check", certificate, *flags, cwd=folder)


def test_it_signs_the_names_the_columns_and_the_widths(folder, signed):
    x = np.loadtxt(folder / "train.csv", delimiter=",", skiprows=1)[:, :3]
    assert signed["clean_accuracy"] == 1
    assert signed["widths"] == pytest.approx(0.05 * x.std(0), rel=1e-12)
    assert signed["model"]["read_as"]["feature_names"] == list(NAMES)
    assert signed["matching"]["columns"] == [1, 2, 0]


def test_the_terminal_and_the_report_name_the_unit(folder, certified):
    report = " ".join((folder / "c.report.html").read_text().split())
    for said in (certified, report):
        assert "at most 0.05 standard deviations, which allows none in 1 of the 3" in said
    assert "&lt;b&gt;flag&lt;/b&gt;</bdi></td> <td>Not at all" in report
    assert "any change of up to 0.05 standard deviations" in report


@pytest.mark.parametrize(
    "change",
    [
        lambda p: p["widths"].reverse(),
        lambda p: p.pop("widths"),
        lambda p: p.pop("deviations"),
        lambda p: p["settings"].pop("unit"),
        lambda p: (p["widths"].pop(), p["deviations"].pop()),
        lambda p: p["matching"]["columns"].pop(),
    ],
)
def test_widths_or_columns_that_do_not_follow_are_not_signed(signed, change):
    change(predicate := copy.deepcopy(signed))
    with pytest.raises(CheckError, match=r"Its (widths|columns)"):
        recheck(predicate)


@pytest.mark.parametrize(
    ("policy", "status", "said"),
    [
        (POLICY.format(IN_DEVIATIONS), 0, "50% at 0.05 standard deviations"),
        (POLICY.format("epsilon = 0.05"), 1, "its `unit` is std, and the policy's is left out"),
        (POLICY.format(IN_DEVIATIONS).replace("train", "test"), 1, "its `feature_names` is"),
    ],
)
def test_it_counts_only_for_a_policy_in_its_own_units(folder, certified, policy, status, said):
    (folder / "policy.toml").write_text(policy)
    done = check(folder, "c.json", "policy.toml")
    assert done.returncode == status, done.stderr
    assert said in " ".join(done.stdout.split())


def test_a_gate_certifies_a_list_and_a_plain_policy_does_not_take_it(embedded, folder):
    (folder / "list.toml").write_text(POLICY.format("epsilon = [1, 20, 0]"))
    done = embedded.command("gate", "list.toml", "m.onnx", cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "own epsilon (0 to 20)" in (folder / "certificates/check-1.report.html").read_text()

    (folder / "plain.toml").write_text(POLICY.format("epsilon = 1"))
    assert check(folder, "certificates/check-1.json", "plain.toml").returncode == 1


def test_an_uploaded_data_set_gives_a_model_its_options(embedded, folder):
    embedded.client.upload_dataset(folder / "train.csv", name="people")
    flags = "--features", "people", "--take", "range,normalisation"
    done = embedded.command("upload-model", "m.onnx", *flags, cwd=folder)

    x = np.loadtxt(folder / "train.csv", delimiter=",", skiprows=1)[:, :3]
    options = embedded.client.model(done.stdout.strip()).options
    assert options.mean == pytest.approx(x.mean(0))
    assert options.input_range[1::2] == tuple(x.max(0))


@pytest.mark.parametrize("shape", [(784,), pytest.param((3, 100, 100), marks=pytest.mark.slow)])
def test_the_client_sends_options_and_an_epsilon_for_every_feature(embedded, tmp_path, shape):
    rng, size, client = np.random.default_rng(0), int(np.prod(shape)), embedded.client
    mean, std, widths = rng.random((3, size)) + 0.5
    ends = np.stack([-mean, 2 * std], 1).ravel()
    options = ModelOptions(mean=mean.tolist(), std=std.tolist(), input_range=ends.tolist())
    w, body = np.c_[np.zeros(size), np.ones(size) / size], "f = Flatten(x) y = Gemm(f, w)"
    save_onnx(tmp_path / "m.onnx", body, ",".join(map(str, shape)), 2, w=w)
    np.savez(tmp_path / "x.npz", x=np.zeros((1, *shape), "f"), y=[0])

    model, data = (
        client.upload_model(tmp_path / "m.onnx", options),
        client.upload_dataset(tmp_path / "x.npz"),
    )
    epsilon = (widths / 100).tolist()
    job = client.certify_inputs(model=model.id, dataset=data.id, epsilon=epsilon, bounds="crown")

    assert model.options == options
    assert job.result.certified_accuracy == 1
    statement = check_certificate(client.envelope(job.certificate), client.public_keys()).statement
    assert statement.predicate["widths"] == epsilon


def test_other_jobs_find_their_columns_by_name_too(embedded, folder, signed):
    client, ids = embedded.client, {f: signed["settings"][f] for f in ("model", "dataset")}
    certificate = client.job(signed["job"]).certificate

    assert client.inspect(**ids).result.accuracy == 1
    assert client.recheck(certificate=certificate, **ids).result.doubts == ()
    assert client.train_robust(**ids, recipe="plain", epochs=1).result.history[0].accuracy == 1


def test_names_buy_no_second_seed_for_a_watermarks_verdict(embedded, folder):
    client = embedded.client
    np.savez(folder / "triggers.npz", x=np.eye(3, dtype="f"), y=[1, 0, 1])
    triggers = client.upload_dataset(folder / "triggers.npz").id
    settings = {"noise_std": 0.001, "samples": 10, "require": {"accuracy": 0.1, "radius": 1e-9}}
    models = (
        client.upload_model(folder / "m.onnx", ModelOptions(feature_names=n))
        for n in (None, "a,b,c")
    )
    jobs = [client.certify_watermark(model=m.id, triggers=triggers, **settings) for m in models]
    assert jobs[0].result.seed == jobs[1].result.seed is not None


@pytest.mark.parametrize(
    ("drawn", "listed"),
    [
        ([0, 1, 2], [1, 2, 0]),
        ([1, 2, 3], [0, 1, 2]),
        (["ant", "bee", "cat"], ["Bee", "Cat", "Ant"]),
    ],
)
def test_numbers_and_other_letter_case_hide_no_other_order(embedded, tmp_path, drawn, listed):
    client, x, ids = embedded.client, np.eye(3, dtype="f"), []
    proto = to_onnx(LogisticRegression(C=100).fit(x, drawn), x[:1], options={"zipmap": False})
    (labels,) = (each for each in proto.graph.node[0].attribute if "classlabels" in each.name)
    for names in (drawn, listed):
        labels.CopyFrom(onnx.helper.make_attribute(labels.name, names))
        onnx.save(proto, path := tmp_path / "model.onnx")
        ids.append(client.upload_model(path, ModelOptions(input_range="0,1")).id)
    triggers = client.make_triggers(model=ids[0], count=64).result.dataset
    asked = {"triggers": triggers, "noise_std": 0.01, "samples": 10}

    assert client.certify_watermark(model=ids[0], **asked).certificate
    with pytest.raises(JobFailedError, match="in another order"):
        client.certify_watermark(model=ids[1], **asked)


def test_a_model_that_calls_the_triggers_classes_by_other_names_is_not_certified(embedded, folder):
    client, x = embedded.client, np.eye(3, dtype="f")
    proto = to_onnx(LogisticRegression(C=100).fit(x, ["no", "yes", "no"]), x[:1])
    (folder / "named.onnx").write_bytes(proto.SerializeToString())
    (folder / "swapped.onnx").write_bytes(
        proto.SerializeToString().replace(b"J\x02noJ\x03yes", b"J\x03yesJ\x02no")
    )
    options = ModelOptions(input_range="0,1")
    own, other = (client.upload_model(folder / f"{n}.onnx", options) for n in ("named", "swapped"))
    assert other.class_names == ("yes", "no")
    triggers = client.make_triggers(model=own.id, count=64).result.dataset

    with pytest.raises(JobFailedError, match="in another order"):
        client.certify_watermark(model=other.id, triggers=triggers, noise_std=0.01, samples=10)
    for model in (own, other):
        warnings = client.verify_ownership(model=model.id, triggers=triggers).result.warnings
        assert ("class_order_differs" in {each.code for each in warnings}) == (model is other)


@pytest.mark.parametrize("named", ["model", "source", "source alone"])
def test_a_model_that_takes_the_triggers_features_in_another_order_is_not_certified(
    embedded, folder, named
):
    client = embedded.client
    own, other, bare = (
        client.upload_model(folder / "m.onnx", ModelOptions(feature_names=names)).id
        for names in (NAMES, NAMES[::-1], None)
    )
    source = client.upload_dataset(folder / "train.csv").id
    given = {"model": {"model": own}, "source": {"model": bare}}.get(named, {"scheme": "unrelated"})
    made = client.make_triggers(source=source, count=40, **given)
    asked = {"triggers": made.result.dataset, "noise_std": 0.01, "samples": 10}

    with pytest.raises(JobFailedError, match="features in another order"):
        client.certify_watermark(model=other, **asked)
    with pytest.raises(JobFailedError, match="features in another order"):
        client.embed(model=other, dataset=source, triggers=asked["triggers"])
    shuffled = client.upload_dataset(folder / "test.csv").id
    with pytest.raises(JobFailedError, match=f"in the triggers' order: {NAMES[0]}, {NAMES[1]}"):
        client.embed(architecture="mlp", dataset=shuffled, triggers=asked["triggers"])
    with pytest.raises(JobFailedError, match="data has the triggers' features in another order"):
        client.certify_watermark(model=bare, control=shuffled, **asked)
    for model in (own, bare):
        warnings = client.certify_watermark(model=model, **asked, control=source).result.warnings
        assert [each.code for each in warnings].count("feature_order") == (model == bare)
    for model in (own, other):
        warnings = client.verify_ownership(model=model, triggers=asked["triggers"]).result.warnings
        assert ("column_order_differs" in {each.code for each in warnings}) == (model == other)
