"""A request's options are not ignored for standing in the wrong place."""

import pytest

import kvplug
from kvplug_vllm.facts import Prompt
from kvplug_vllm.keys import KeyRecipe, Options


@pytest.mark.parametrize(
    ("params", "advice"),
    [
        ({"lmcache.skip_save": True}, '"kvplug": {"save": false}'),
        ({"lmcache.tag.user": "a", "kvplug": {}}, '"kvplug": {"tags":'),
        ({"lmcache.ttl": 5}, '"kvplug" takes tags, load, save'),
        ({"save": False}, '"kvplug": {"save":'),
        ({"kvplug.load": False}, '"kvplug": {"load":'),
        ({"KVPlug": {"save": False}}, 'under "kvplug"'),
    ],
)
def test_an_option_in_the_wrong_place_is_refused(params, advice):
    with pytest.raises(kvplug.InputError, match=advice):
        Options.of(Prompt([1], params=params))


def test_other_connectors_parameters_pass():
    params = {"do_remote_decode": True, "remote_block_ids": [1], "tp_size": 2, "max_offload_tokens": 5}
    assert Options.of(Prompt([1], params={**params, "kvplug": {"save": False}})) == Options(save=False)


@pytest.mark.parametrize("name", ["lora", "reset"])
def test_a_requests_tag_neither_replaces_nor_imitates_one_of_the_engines(name):
    def tags(own, asked):
        return KeyRecipe.of(Prompt([1], params={"kvplug": {"tags": asked}}), own, 0).tags

    assert tags({name: "a"}, {name: "x"}) != tags({name: "b"}, {name: "x"})
    assert tags({name: "a"}, {}) != tags({}, {name: "a"})
