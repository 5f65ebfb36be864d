"""The upstream methods that `torchkernels.patches` wraps."""

import ast
import hashlib
import inspect
import textwrap

import processes
import pytest

from torchkernels import installation

# On a mismatch, read upstream's change, mend the wrapper if it needs it, and add the new digest.
KNOWN = {
    "Kernel.__call__": ["d036e9958f50"],
    "LinearOperator._mul_matrix": ["7c618d19868f"],
    "DiagLinearOperator.matmul": ["a8ee5a5012f9"],
    "LinearOperator.solve": ["73eccf3061cf"],
    "GP.__call__": ["087cefaf409c"],
    "ExactGP.__call__": ["27e200333e94"],
    "ApproximateGP.__call__": ["14313b67a7d0"],
    "MultivariateNormal.rsample": ["423fdd7e2a02"],
    "MultivariateNormal.log_prob": ["fb32b5ae24f9"],
    "ExactMarginalLogLikelihood.forward": ["157ca3b2f670"],
}


def digest(method):
    """Of the code, without its comments, docstring and annotations."""
    (function,) = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(method)))).body
    statements = function.body[ast.get_docstring(function) is not None :]
    text = " ".join([*inspect.signature(method).parameters, *map(ast.unparse, statements)])
    return hashlib.sha256("".join(filter(lambda character: character not in "() \n", text)).encode()).hexdigest()[:12]


@pytest.mark.parametrize(("owner", "name"), installation.WRAPPERS, ids=lambda part: getattr(part, "__name__", part))
def test_upstream_has_not_changed(owner, name):
    assert digest(getattr(owner, name)) in KNOWN[f"{owner.__name__}.{name}"]


def test_models_without_our_kernels_give_the_same_bits():
    processes.run("""
        import math, gps, gpytorch, torch, torchkernels as tk
        from gpytorch import kernels, settings
        from test_models import EXACT

        def results():
            torch.manual_seed(0)
            (x, y), found = gps.data(90), []
            for kind in EXACT:
                model = EXACT[kind](kernels, x, y).double()
                with settings.max_cholesky_size(50):
                    found += [gps.loss(model), *gps.predict(model, x[:5] + 0.01)]
                    model.likelihood.parameters().__next__().data += 1
                    found.append(model(x[:5] + 0.01).mean)
                found.append(torch.tensor(hash(type(model.prediction_strategy))))
            with settings.observation_nan_policy("mask"):
                found.append(gps.loss(EXACT["plain"](kernels, x, y.index_fill(0, torch.tensor(3), math.nan)).double()))
            return found

        before, original = results(), gpytorch.models.ExactGP.__call__
        tk.RBFKernel()
        assert gpytorch.models.ExactGP.__call__ is not original
        assert all(map(torch.equal, before, results()))
    """)
