import inspect
import json

import flax
import jax
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.core.introspection.user_code import is_builtin_class, is_user_file, is_user_module


@pytest.mark.parametrize("module", [jaxrl, jax, flax, optax, np, json, pytest])
def test_a_module_and_its_file_are_classified_alike(module):
    expected = module is pytest
    assert is_user_module(module.__name__) == expected
    assert is_user_file(inspect.getfile(module)) == expected


def test_a_subclass_of_a_builtin_class_is_not_builtin():
    class Custom(jaxrl.Env):
        pass

    assert is_builtin_class(jaxrl.Env) and not is_builtin_class(Custom)
