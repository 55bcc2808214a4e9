import copy
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from mlflow.models import ModelSignature
from mlflow.types import Schema, TensorSpec
from torch import nn

import mlflow_conformal as mc

pytestmark = pytest.mark.flavors
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(400, 4)), columns=list("abcd"))
ROWS = torch.tensor(X.to_numpy(), dtype=torch.float32)
IMAGES = RNG.integers(0, 256, (200, 3, 20, 20), dtype=np.uint8)
TOKENS = {"ids": torch.tensor(RNG.integers(50, size=(200, 9))), "mask": torch.rand(200, 9) < 0.8}
PINS = {"pip_requirements": ["torch"]}


def network(outputs=3):
    torch.manual_seed(0)
    layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, outputs)
    return nn.Sequential(*layers)


def truth(module, *args, pick=lambda output: output, **kwargs):
    """The module's own probabilities, and labels that are drawn from them."""
    with torch.no_grad():
        P = pick(copy.deepcopy(module).eval()(*args, **kwargs)).double().softmax(1)
    return P.numpy(), torch.multinomial(P, 1).ravel().numpy()


class Wrapped(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.inner, self.wrap = network(), wrap

    def forward(self, x):
        return self.wrap(self.inner(x))


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 3)

    def forward(self, ids, mask):
        return {"logits": (self.embedding(ids) * mask[..., None]).sum(1), "length": mask.sum(1)}


class BagOfDict(Bag):
    def forward(self, batch):
        return super().forward(**batch)


def test_a_module_in_training_mode_is_left_as_it_was(whole_life):
    module = network()
    before, (P, y) = copy.deepcopy(module.state_dict()), truth(module, ROWS)
    pins = whole_life(mc.ConformalClassifier(module), X, y, P)
    assert f"torch=={torch.__version__.partition('+')[0]}" in pins
    assert all(one.training for one in module.modules())
    assert all(torch.equal(before[key], value) for key, value in module.state_dict().items())


def test_images_by_uri(whole_life, logged):
    module = nn.Sequential(nn.Conv2d(3, 2, 5), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(512, 4))
    module[1].running_var.fill_(100**2)
    uri = logged("pytorch", module.eval(), input_example=IMAGES[:3].astype("float32"), **PINS)
    P, y = truth(module, torch.tensor(IMAGES).float())
    whole_life(mc.ConformalClassifier(uri), IMAGES, y, P)


def test_a_dict_of_tensors(whole_life):
    module = Bag()
    P, y = truth(module, **TOKENS, pick=lambda output: output["logits"])
    whole_life(mc.ConformalClassifier(module), TOKENS, y, P)


def test_a_dict_as_one_argument_or_an_export_with_several_inputs(logged):
    module, of_dict = Bag(), BagOfDict()
    of_dict.load_state_dict(module.state_dict())
    P, y = truth(module, **TOKENS, pick=lambda output: output["logits"])
    example = tuple(tensor[:2] for tensor in TOKENS.values())
    specs = [TensorSpec(v.numpy().dtype, (-1, 9), name) for name, v in TOKENS.items()]
    signature = ModelSignature(Schema(specs))
    uri = logged("pytorch", module, input_example=example, signature=signature, **PINS)
    for model in (of_dict, uri):
        classifier = mc.ConformalClassifier(model).calibrate(TOKENS, torch.tensor(y))
        assert classifier.predict_proba(TOKENS) == pytest.approx(P, abs=1e-5)
    with pytest.raises(mc.ConformalError, match="'ids' must hold numbers of type int64"):
        classifier.predict(TOKENS | {"ids": TOKENS["ids"] + 0.5})
    with pytest.raises(mc.ConformalError, match="X lacks 'mask'"):
        mc.ConformalClassifier(module).calibrate({"ids": TOKENS["ids"]}, y)


@pytest.mark.parametrize("form", ["one row", "rows", "pickle", "script"])
def test_each_way_of_logging_from_the_command_line(form, logged, by_command):
    module = network().eval()
    P, y = truth(module, ROWS)
    if form in ("pickle", "script"):
        model = torch.jit.script(module) if form == "script" else module
        uri = logged("pytorch", model, serialization_format="pickle", **PINS)
    else:
        example = ROWS[: 1 if form == "one row" else 5].numpy()
        uri = logged("pytorch", module, input_example=example, **PINS)
    assert by_command(uri, X, y).predict_proba(X) == pytest.approx(P, abs=1e-5)


def test_an_export_in_training_mode_is_refused(logged):
    uri = logged("pytorch", network(), input_example=ROWS[:5].numpy(), **PINS)
    with pytest.raises(mc.ConformalError, match=r"Call its eval\(\) before"):
        mc.ConformalClassifier(uri).calibrate(X, truth(network(), ROWS)[1])


@pytest.mark.parametrize(
    ("wrap", "column"),
    [
        (lambda z: z.softmax(1), None),
        (lambda z: z.log_softmax(1), None),
        (lambda z: {"loss": z.sum(), "logits": z, "hidden": (z, z)}, None),
        (lambda z: namedtuple("Pair", "features logits")(-z, z), None),
        (lambda z: {"head": z, "features": -z}, "head"),
        (lambda z: (-z, z), 1),
        (lambda z: [z, None], 0),
    ],
)
def test_forms_of_output(wrap, column):
    P, y = truth(network(), ROWS)
    classifier = mc.ConformalClassifier(mc.Output(Wrapped(wrap), column=column, batch_size=150))
    assert classifier.calibrate(ROWS, y).predict_proba(ROWS) == pytest.approx(P, abs=1e-5)
    if column is not None:
        with pytest.raises(mc.ConformalError, match="Choose the one to read"):
            mc.ConformalClassifier(Wrapped(wrap)).calibrate(ROWS, y)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_regressor_of_any_precision_on_tensors_with_gradients(dtype):
    module, rows = network(1).eval().to(dtype), ROWS.clone().requires_grad_()
    expected = module(ROWS.to(dtype)).detach().double().ravel().numpy()
    regressor = mc.ConformalRegressor(module).calibrate(rows, expected + RNG.normal(size=400))
    assert regressor.predict(rows) == pytest.approx(expected, abs=1e-5)


def test_batches_are_bounded_and_have_no_gradients():
    seen, module = [], nn.Sequential(nn.Flatten(), nn.Linear(1200, 1))
    module.register_forward_hook(lambda _, x, out: seen.append((len(out), out.requires_grad)))
    for model, most in [(module, 32), (mc.Output(module, batch_size=5), 5)]:
        seen.clear()
        mc.ConformalRegressor(model).calibrate(IMAGES, RNG.normal(size=200))
        assert max(seen) == (most, False)


@pytest.mark.parametrize("group", ["region", "number", "d"])
def test_a_column_of_groups_is_a_feature_only_if_the_module_needs_it(group):
    rows = X.assign(d=np.sign(X["d"]))
    P, y = truth(network(), torch.tensor(rows.to_numpy("float32")))
    rows = rows.assign(
        **{group: np.where(X["d"] > 0, "N", "S") if group == "region" else rows["d"]}
    )
    classifier = mc.ConformalClassifier(network(), mondrian=mc.Groups(group)).calibrate(rows, y)
    assert classifier.predict_proba(rows) == pytest.approx(P, abs=1e-5)


@pytest.mark.parametrize("behind_function", [False, True])
@pytest.mark.parametrize("change", ["step", "data", "layer"])
def test_further_training_is_noticed(change, behind_function):
    module = network().eval()
    model = (lambda rows: module(torch.tensor(rows))) if behind_function else module
    classifier = mc.ConformalClassifier(model).calibrate(ROWS, truth(module, ROWS)[1])
    module(ROWS).square().mean().backward()
    classifier.predict(ROWS)
    if change == "step":
        torch.optim.SGD(module.parameters(), 0.1).step()
    elif change == "data":
        module[0].weight.data.add_(0.1)
    else:
        module[3] = nn.Linear(16, 3)
    with pytest.raises(mc.ConformalError, match="fitted again"):
        classifier.predict(ROWS)


@pytest.mark.parametrize("compiled", [False, True])
def test_switching_modes_changes_no_answer(compiled):
    P, y = truth(network(), ROWS)
    module = (torch.compile(network(), backend="eager") if compiled else network()).eval()
    classifier = mc.ConformalClassifier(module).calibrate(X, y)
    module.train()
    assert classifier.predict_proba(X) == pytest.approx(P, abs=1e-5)


def test_a_scripted_module_must_be_logged():
    with pytest.raises(mc.ConformalError, match=r"mlflow\.pytorch\.log_model"):
        mc.ConformalRegressor(torch.jit.script(network(1))).calibrate(X, X["a"])
