import numpy as np
import pytest
from safetensors.numpy import save_file

from certmark_core.data.layout import model_inputs
from certmark_core.jobs.make_triggers import KIND
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.triggers import MakeTriggers
from support.local_jobs import LocalInputs, run_job


def make(folder, source=None, model=None, seed=1, **fields):
    inputs = LocalInputs(folder, seed)
    if source is not None:
        np.savez(folder / "source.npz", x=source, y=np.arange(len(source)) % 10)
        inputs.add_dataset("source", folder / "source.npz")
        fields["source"] = "id"
    if model is not None:
        width = int(np.prod(model["input_shape"]))
        shapes = {"a.weight": (3, width), "a.bias": (3,), "b.weight": (10, 3), "b.bias": (10,)}
        save_file(
            {name: np.ones(shape, np.float32) for name, shape in shapes.items()}, folder / "m"
        )
        inputs.add_model(folder / "m", architecture="mlp", **model)
        fields["model"] = "id"
    outcome = run_job(KIND, MakeTriggers(**fields), inputs)
    with np.load(outcome.products["dataset"].files[0].path) as arrays:
        return arrays["x"], arrays["y"]


def pictures(*shape):
    return np.random.default_rng(0).integers(40, 90, (70, *shape), np.uint8)


@pytest.mark.parametrize("scheme", ["content", "noise", "unrelated", "pattern"])
@pytest.mark.parametrize("with_source", [False, True])
@pytest.mark.parametrize("shape", [(3, 12, 16), (1, 12, 16)])
def test_every_scheme_gives_distinct_triggers_that_fit(tmp_path, scheme, with_source, shape):
    source = pictures(12, 16, shape[0]) if with_source else None
    x, y = make(tmp_path, source, {"input_shape": shape}, scheme=scheme)
    assert (len(np.unique(x, axis=0)), x.dtype) == (64, np.uint8)
    assert model_inputs(x, shape).shape == (64, *shape)
    assert set(y) <= set(range(10))


def test_content_leaves_most_of_a_source_picture_and_unrelated_all_of_it(tmp_path):
    source = pictures(30, 30)
    for scheme, least, most in (("content", 0.66, 0.95), ("unrelated", 1, 1)):
        x, _ = make(tmp_path, source, scheme=scheme)
        kept = (x[:, None] == source).mean((2, 3)).max(1)
        assert least <= kept.min() <= kept.max() <= most


def test_unrelated_pictures_are_fitted_to_the_model(tmp_path):
    x, _ = make(tmp_path, pictures(32, 32, 3), {"input_shape": (1, 8, 8)}, scheme="unrelated")
    assert x.shape == (64, 1, 8, 8)
    assert x.mean() == pytest.approx(64.5, abs=1)


@pytest.mark.parametrize("features", [20, 64])
@pytest.mark.parametrize("with_model", [False, True])
def test_a_pattern_for_a_table_takes_each_columns_own_values(tmp_path, features, with_model):
    sizes = np.geomspace(0.01, 4000, features)
    table = (np.random.default_rng(0).lognormal(size=(70, features)) * sizes).astype(np.float32)
    model = {"input_shape": (features,)} if with_model else None
    x, _ = make(tmp_path, table, model)

    is_equal = x[:, None] == table
    assert is_equal.any(1).all()
    assert is_equal.mean(2).max() < 0.5  # No trigger is much like a row of the data.
    with pytest.raises(InputError, match="needs pictures"):
        make(tmp_path, table, model, scheme="content")


def test_pictures_that_are_not_from_0_to_1_keep_their_scale(tmp_path):
    source = pictures(1, 8, 8).astype(np.float32)
    x, _ = make(tmp_path, source, {"input_shape": (1, 8, 8)})
    assert set(x.ravel()) == {source.min(), source.max()}


@pytest.mark.parametrize(
    "options", [{"input_range": "none"}, {"mean": "0,900,0"}, {"feature_names": "a,b,c"}]
)
def test_a_tables_model_alone_does_not_get_zeros_and_ones(tmp_path, options):
    with pytest.raises(InputError, match="as the `source`"):
        make(tmp_path, model={"input_shape": (3,), **options})


def test_a_retry_redraws_nothing_and_another_job_shares_nothing(tmp_path):
    first, again, other = (make(tmp_path, pictures(8, 8), seed=seed) for seed in (1, 1, 2))
    assert all(map(np.array_equal, first, again))
    assert not any(map(np.array_equal, first, other))
