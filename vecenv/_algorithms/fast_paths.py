"""What vecenv keeps for one model: its gate, and the fast paths that the gate has let through."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from vecenv import _stock as sb3
from vecenv._algorithms.episode_ends import StepCount
from vecenv._algorithms.lean.gate import Gate, space_kind
from vecenv._algorithms.lean.policy import LeanPolicy, Predict
from vecenv._algorithms.lean.update import LeanUpdate
from vecenv._algorithms.self_check import check_training
from vecenv._algorithms.table import row_of
from vecenv._errors import warn
from vecenv._gate.checking import CHECKING
from vecenv._gate.internals import global_module_hooks
from vecenv._gate.stock import NotStock, check_ambient_state, is_library_code
from vecenv._installing import PROGRAM
from vecenv._lazy import require

if TYPE_CHECKING:
    from vecenv._algorithms.fused.learners.model import FusedModel

_T = TypeVar("_T")
FUSED = "fused training"


def require_fused_extra() -> None:
    for module in ("numba", "platformdirs", "scipy", "threadpoolctl"):
        require(module, "fused", "fused=True")


class FastPaths:
    """Serves `model`.

    :param mixin: the class to put before SB3's in a self-check.
    :param stock_train: returns the `train` that follows vecenv's in the model's class.
    """

    def __init__(self, model: Any, mixin: type, stock_train: Callable[[], Callable[..., None]]) -> None:
        self._model, self._mixin, self._stock_train = model, mixin, stock_train
        #: The algorithm whose `train()` the fast paths know, if the model is one, and its library's class.
        self.algorithm = row_of(type(model))
        self.stock_class = self.algorithm.stock_base(type(model)) if self.algorithm else None
        #: Whether the model was left to choose its device.
        self.device_is_auto = False
        #: That of the latest `learn()`, under `vecenv run --profile`.
        self.breakdown: object = None
        self.gate = Gate()
        self.update = LeanUpdate(self.gate)
        #: Whether `learn()` is running, and whether no subclass or callback could look at the model before it ends.
        self.learning = self.unobserved = False
        self.step_count: StepCount | None = None
        self._fused: FusedModel | None = None
        self._refused: LeanPolicy | None = None
        self._answers: dict[object, Any] = {}
        self._warned: set[str] = set()

    def check_stock(self, method: Callable[..., object], owner: type | None, fused: bool = False) -> None:
        """Raise unless `method` is that of the library's class `owner`, and the lean code reproduces it here.

        :param fused: leaves out the comparison of the lean code, for a caller that compares the fused form.
        """
        function, model = getattr(method, "__func__", method), self._model
        if function is not getattr(owner, function.__name__, None) or not is_library_code(function):
            raise NotStock(f"{function.__qualname__} is not one that the lean code knows")
        if model.device.type != "cpu":
            raise NotStock(f"lean code is untried on {model.device.type}")
        check_ambient_state()
        if any(global_module_hooks()):  # it would also see the self-check
            raise NotStock("every module has a hook")
        if not (CHECKING.get() or fused):
            check_training(self._mixin, self.stock_class or sb3.A2C, space_kind(model.action_space), False)

    def fused(self, to_train: bool = True) -> "FusedModel | None":
        """Return the model's fused form, or None if it has not asked for that or must take the default path.

        :param to_train: False spares the checks of the optimizers and the buffer, for a caller that only plays.
        """
        model, fused = self._model, self._fused
        if not model.fused:
            return None
        if self.unobserved:
            return self.decided(FUSED, self._find_fused)
        if fused and not to_train and self.gate.still_admits(fused.lean, model.policy) and fused.has_its_weights():
            return fused
        return self._find_fused(to_train)

    def predictor(self, predict: Any, deterministic: bool) -> Predict:
        """Return what does the work of `predict`, the library's method bound to the model, in the least time."""
        question = getattr(predict, "__func__", None), bool(deterministic)
        if self.unobserved and question in self._answers:
            return self._answers[question]
        fused = None if self.algorithm and self.algorithm.recurrent else self.fused(to_train=False)
        if not fused:
            found = self.gate.predictor(predict, deterministic)
        elif question in fused.predictors:
            found = fused.predictors[question]
        else:
            found = fused.predictors[question] = self.gate.predictor(predict, deterministic, fused.predict)
        if self.unobserved:
            self._answers[question] = found
        return found

    def is_fused(self) -> bool:
        """As it was last found to be."""
        return self._model.fused and bool(self._fused or self.fused())

    def decided(self, question: str, decide: Callable[[], _T]) -> _T:
        """Return `decide()`. While nothing can change the model, its first answer holds."""
        if not self.unobserved:
            return decide()
        if question not in self._answers:
            self._answers[question] = decide()
        return self._answers[question]

    def reconsider(self, unobserved: bool = False) -> None:
        """Decide everything anew."""
        self.unobserved, self._answers = unobserved, {}

    def _find_fused(self, to_train: bool = True) -> "FusedModel | None":
        lean = self.gate.lean(self._model.policy)
        if lean and lean is self._refused:  # until the policy changes, or the next learn()
            return None
        if not (self._fused or lean is None):
            require_fused_extra()
        if self.gate.admits(FUSED, self._check_fused, lean, to_train):
            return self._fused
        self.settle()
        self._fused, self._refused = None, lean
        # Under a program's default, the report at its end says so.
        if (reason := self.gate.reasons[FUSED]) not in self._warned and "fused" in vars(self._model):
            self._warned.add(reason)
            warn(f"This {type(self._model).__name__} takes the default path despite fused=True, because {reason}.")
        return None

    def _check_fused(self, lean: LeanPolicy | None, to_train: bool) -> None:
        model, reasons = self._model, self.gate.reasons
        if model.device.type != "cpu":
            raise NotStock(f'it is on {model.device.type}, and the kernels need device="cpu"')
        if not lean:
            raise NotStock(reasons.get("torch's operations") or reasons["the policy"])
        if not (self._fused and self._fused.lean is lean and self._fused.is_current()):
            self.settle()
            if not (self.algorithm and self.stock_class):
                raise NotStock("its algorithm has no fused form")
            self.check_stock(self._stock_train(), self.stock_class, fused=True)
            self._fused, to_train = self.algorithm.fused_form()(model, lean), True
            if not CHECKING.get():
                check_training(self._mixin, self.stock_class, space_kind(model.action_space), True)
        self._fused.check(to_train)

    def describe(self) -> dict[str, tuple[str, str]]:
        """For the policy and the update: the path that it last took and why, and the change that would help."""
        reasons, smaller = self.gate.reasons, "use a smaller network, or fewer updates."
        if self._fused:
            return dict.fromkeys(("policy", "update"), ("fused path", smaller))
        if FUSED in reasons:
            why, advice = f"because {reasons[FUSED]}", f"change the model, which is not fused because {reasons[FUSED]}."
        elif self.algorithm and self.gate.lean(self._model.policy):
            option = "--fused or fused=True" if PROGRAM.installed else "fused=True"
            why, advice = f"because {option} was not given", f"pass {option}."
        else:
            why, advice = "because this algorithm or policy has no fused form", smaller
        found = {}
        for part, own in (("policy", "collection"), ("update", "the update")):
            refusal = reasons.get(own) or reasons.get("torch's operations") or reasons.get("the policy")
            found[part] = f"SB3's path, because {refusal}" if refusal else f"default path, {why}", advice
        return found

    def report(self) -> None:
        """Note which path the model took, for the program's end."""
        policy, update = (path for path, _ in self.describe().values())
        paths = policy if policy == update else f"to act, {policy}. To update, {update}"
        PROGRAM.reports[f"{type(self._model).__name__}: {paths}."] = None
        if self.breakdown:
            PROGRAM.reports[str(self.breakdown)] = None

    def settle(self) -> None:
        """Leave the gradients and the distribution as SB3 would have."""
        self.update.settle()
        if self._fused:
            self._fused.settle()
