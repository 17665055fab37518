"""Say what kind of model an ONNX file is, where it is one that no export would make a network."""

from collections.abc import Collection

from certmark_core.data.messages import listing
from certmark_core.graph.refusals import unsupported_operators
from certmark_core.schemas.errors import InputError

_NO_NETWORKS = {
    "ai.onnx.ml.TreeEnsemble": "made of decision trees",
    "ai.onnx.ml.SVM": "a support vector machine that keeps its support vectors",
    "ai.onnx.ml.LinearRegressor": "a regression",
}
_BY_ANSWERS = "As it is, `verify-ownership` takes its answers as `predictions`."


def refusal_of(operators: Collection[str]) -> InputError:
    """For a model that needs these operators, which have no translation."""
    for start, what in _NO_NETWORKS.items():
        if any(name.startswith(start) for name in operators):
            return InputError(
                "unsupported_operator",
                f"The model is {what}, and certmark reads only linear classifiers and neural "
                "networks. No other export of it would be read.",
                "From scikit-learn, these are read: LogisticRegression, LinearSVC, "
                "RidgeClassifier, SGDClassifier and MLPClassifier.",
            )
    if "ai.onnx.ml.FeatureVectorizer" in operators:
        return InputError(
            "unsupported_operator",
            "The model takes each column as an input of its own, as an export from a data frame.",
            'Export it from an array: `skl2onnx.to_onnx(model, X[:1].to_numpy("float32"))`.',
        )
    # These keep their numbers in attributes, so the usual offer of a fingerprint would be empty.
    if "ai.onnx.ml.LinearClassifier" in operators:
        return InputError(
            "unsupported_operator",
            "The model computes further with a linear classifier's probabilities, as "
            "OneVsRestClassifier and CalibratedClassifierCV do.",
            f"Export one classifier for all the classes, with no wrapper. {_BY_ANSWERS}",
        )
    if steps := [name for name in operators if name.startswith("ai.onnx.ml.")]:
        return InputError(
            "unsupported_operator",
            f"The model has steps that are not supported: {listing(sorted(set(steps)))}.",
            f"Apply those to the data, and export only scalers and a classifier. {_BY_ANSWERS}",
        )
    return unsupported_operators(operators)
