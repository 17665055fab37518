import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import StandardScaler

from certmark_core.data.feature_options import with_features
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions

FILE = 'name,mean,std,low,high\nage,40.5,12,18,90\n"pay, net",2500,0,0,9000.25\n'
LISTED = ModelOptions(
    feature_names=("age", "pay, net"), mean=(40.5, 2500), std=(12, 1), input_range="18,90,0,9000.25"
)
ALL = ("names", "range", "normalisation")


def options(path, text=None, take=None, **given):
    if text is not None:
        path.write_text(text)
    return with_features(ModelOptions(**given), [NamedFile(path.name, path)], take)


@pytest.fixture(scope="module")
def cancer():
    return load_breast_cancer(as_frame=True)


@pytest.mark.parametrize("part", ["frame", "data"], ids=["labelled", "unlabelled"])
def test_a_table_gives_what_scikit_learn_fits_and_by_default_only_names(tmp_path, cancer, part):
    cancer[part].to_csv(path := tmp_path / "t.csv")
    scaler, found = StandardScaler().fit(cancer.data), options(path, take=ALL)

    assert found.feature_names == tuple(cancer.feature_names)
    assert found.mean == pytest.approx(scaler.mean_, rel=1e-6)  # Float32's precision.
    assert found.std == pytest.approx(scaler.scale_, rel=1e-6)
    assert found.input_range[::2] == tuple(cancer.data.min())
    assert found.input_range[1::2] == tuple(cancer.data.max())
    assert options(path) == ModelOptions(feature_names=found.feature_names, input_range="none")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_summary_from_pandas_is_a_feature_file(tmp_path, cancer, is_transposed):
    summary = cancer.frame.describe()
    (summary.T if is_transposed else summary).to_csv(tmp_path / "f.csv")
    found = options(tmp_path / "f.csv")

    assert found.feature_names == tuple(cancer.feature_names)
    assert found.std == tuple(cancer.data.std())
    assert found.input_range[1::2] == tuple(cancer.data.max())


def test_images_give_one_value_for_each_channel(tmp_path):
    x = np.random.default_rng(0).integers(0, [50, 100, 256], (9, 4, 5, 3)).astype(np.uint8)
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(9))
    found = options(tmp_path / "a.npz", take=["normalisation"])

    assert found.mean == pytest.approx(x.mean((0, 1, 2)) / 255, rel=1e-6)
    assert found.std == pytest.approx(x.std((0, 1, 2)) / 255, rel=1e-6)
    assert found.input_range == (0, 1)


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        FILE.replace("\n", ",Remarks\n"),
        "Features\n\nMax;Min;Feature;SD;Mean\n90;18;age;12;40,5\n\n9000,25;0;pay, net;0;2500\n",
    ],
)
def test_a_feature_file_gives_all_that_it_holds(tmp_path, text):
    assert options(tmp_path / "f.csv", text) == LISTED


def test_what_is_typed_stays_and_only_what_is_asked_for_is_taken(tmp_path):
    path = tmp_path / "f.csv"
    assert options(path, FILE, input_range="0,1").input_range == (0, 1)
    assert options(path, FILE, take=["range"]) == ModelOptions(input_range=LISTED.input_range)
    assert options(path, "name\nage\npay\n").feature_names == ("age", "pay")


@pytest.mark.parametrize(
    ("text", "settings", "said"),
    [
        (FILE.replace("12", "n/a"), {}, "Line 2 .* `n/a` as a `std`"),
        ("name;mean\na;1,500\n", {}, "decimals or for thousands"),
        ("name;mean\na;1,5\nb;2.5\n", {}, "both decimal points and decimal commas"),
        ("name,std\na,1\nb,2\nTotal,3\n", {}, "adds up the others"),
        ("name,low\na,1\n", {}, "only one end"),
        (FILE.replace("std", "stdd"), {}, "`stdd`"),
        ("name,mean\na,1\n", {"take": ["range"]}, "gives no range"),
        (FILE, {"feature_names": "pay,age"}, "does not list the features as"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, settings, said):
    with pytest.raises(InputError, match=said):
        options(tmp_path / "f.csv", text, **settings)
