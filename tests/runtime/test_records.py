"""A record behaves as a frozen pydantic model does, alone and as a field of one."""

import copy
import pickle

import numpy as np
import pytest
from pydantic import BaseModel, ValidationError

from pipeline_runtime.generation.rules import Generation
from pipeline_runtime.signature import Signature, TensorSpec

SPEC = TensorSpec(name="x", dtype="int64", shape=["batch", np.int64(3)])


class Holder(BaseModel):
    signature: Signature | None = None


def test_fields_are_converted_and_checked():
    assert SPEC.shape == ("batch", 3) and type(SPEC.shape[1]) is int
    assert Generation(sequence_bias=[([1], -np.inf)]).sequence_bias == (((1,), -1e30),)
    for wrong in ({"bad_words_ids": [[]]}, {"bad_words_ids": [[-1]]}, {"repetition_penalty": 0}):
        with pytest.raises(ValidationError, match=next(iter(wrong))):
            Generation(**wrong)
    with pytest.raises(AttributeError, match="frozen"):
        SPEC.name = "y"
    assert Signature(inputs=[]).ranges is not Signature(inputs=[]).ranges


def test_copies_keep_the_fields_that_were_given():
    changed = SPEC.model_copy(update={"padding": 1})
    assert changed != SPEC and SPEC.padding == 0
    for same in (pickle.loads(pickle.dumps(changed)), copy.deepcopy(changed)):
        assert same == changed and hash(same) == hash(changed)
        assert [*same.model_dump(exclude_unset=True)] == ["name", "dtype", "shape", "padding"]


def test_a_pydantic_model_reads_and_writes_one():
    holder = Holder(signature=Signature(inputs=[SPEC], generation={"start": [1, None]}))
    assert Holder.model_validate_json(holder.model_dump_json()) == holder
    assert "id_limits" in str(Holder.model_json_schema())
    with pytest.raises(ValidationError, match=r"signature\.inputs\.0\.dtype"):
        Holder(signature={"inputs": [{"name": "x", "shape": []}]})


def test_a_rare_field_is_written_only_where_it_is_used():
    plain, masked = Signature(inputs=()), Signature(inputs=(), ignore_index=0, map_shape=(3, "any"))
    assert not plain.model_dump().keys() & set(Signature.rare_fields)
    assert masked.model_dump().keys() - plain.model_dump().keys() == {"ignore_index", "map_shape"}
    assert Signature.model_validate_json(masked.model_dump_json()) == masked
