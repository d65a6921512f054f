import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    BartConfig,
    BartForConditionalGeneration,
    GPT2Config,
    GPT2LMHeadModel,
    T5Config,
    T5ForConditionalGeneration,
)

from sidstream import Ranker, Subset
from sidstream.client.huggingface import SidLogitsProcessor, beam_search, sid_text, sid_token_ids
from sidstream.client.trie.trie import Trie
from sidstream.errors import InvalidInput

SIZES = (12, 4, 4)
EOS_TOKEN_ID = 1
# In text order, as in tokens.json, so that a level's tokens are not in the order of its codes.
TOKENS = sorted(f"<{letter}_{code}>" for letter, size in zip("abc", SIZES, strict=True) for code in range(size))
TOKENIZER = SimpleNamespace(get_vocab=lambda: {token: 5 + n for n, token in enumerate(TOKENS)})
TOKEN_IDS = sid_token_ids(TOKENIZER, SIZES)
SIDS = np.column_stack(np.unravel_index(np.random.default_rng(0).permutation(192), SIZES))
PROMPTS = torch.tensor([[2, 3], [4, 2]])


def create_trie(count):
    return Trie.from_sids([str(n) for n in range(count)], SIDS[:count], SIZES)


def create_tiny_model(kind="decoder"):
    torch.manual_seed(0)
    tokens = {"vocab_size": 30, "eos_token_id": EOS_TOKEN_ID, "pad_token_id": 0}
    if kind == "decoder":
        return GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=1, bos_token_id=0, **tokens)).eval()
    if kind == "bart":
        sizes = {
            f"{side}_{size}": 1 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
        }
        return BartForConditionalGeneration(
            BartConfig(d_model=16, forced_eos_token_id=EOS_TOKEN_ID, **sizes, **tokens)
        ).eval()
    config = T5Config(d_model=16, d_ff=16, num_layers=1, num_heads=1, decoder_start_token_id=0, **tokens)
    return T5ForConditionalGeneration(config).eval()


def create_inputs(prompts=PROMPTS):
    return {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}


def run_search(model, processors, beams, prompts=PROMPTS, **options):
    options = {"max_new_tokens": 3, "num_beams": beams, "num_return_sequences": beams} | options
    return model.generate(**create_inputs(prompts), logits_processor=processors, **options)


def to_tokens(sids):
    return torch.tensor([[TOKEN_IDS[level][code] for level, code in enumerate(sid)] for sid in sids])


def compute_exact_ranking(model, prompt, count):
    """Every item with its log-probability, best first, with no search."""
    tokens = to_tokens(SIDS[:count])
    logits = model(torch.cat([prompt.expand(count, -1), tokens], dim=1)).logits[:, 1:-1]
    scores = logits.log_softmax(-1).gather(2, tokens[..., None]).sum((1, 2))
    return [(str(n), pytest.approx(scores[n].item(), abs=1e-4)) for n in scores.argsort(descending=True).tolist()]


def test_a_wide_beam_ranks_the_live_items_as_the_model_does():
    model = create_tiny_model()
    processor = SidLogitsProcessor(create_trie(12), TOKEN_IDS, 2)
    results = processor.items(run_search(model, [processor], 12))
    assert results == [item for prompt in PROMPTS for item, _ in compute_exact_ranking(model, prompt, 12)]


@pytest.mark.parametrize(("kind", "prompt_length"), [("decoder", 2), ("encoder-decoder", 1)])
@pytest.mark.parametrize("options", [{}, {"num_beams": 1, "do_sample": True}])
def test_every_sequence_is_a_live_item_then_the_end_token(kind, prompt_length, options):
    processor = SidLogitsProcessor(create_trie(30), TOKEN_IDS, prompt_length, eos_token_id=EOS_TOKEN_ID)
    sequences = run_search(create_tiny_model(kind), [processor], 5, max_new_tokens=9, **options)
    assert sequences[:, prompt_length + 3 :].tolist() == [[EOS_TOKEN_ID]] * 10
    assert None not in processor.items(sequences)


def test_updates_during_a_search_take_effect_in_the_next_search():
    model = create_tiny_model()
    trie = create_trie(30)
    processor = SidLogitsProcessor(trie, TOKEN_IDS, 2)
    undisturbed = run_search(model, [processor], 5)

    def replace_catalog(input_ids, scores):
        if input_ids.shape[1] == 3:
            for n in range(30):
                trie.remove(str(n))
                trie.add(str(30 + n), SIDS[30 + n])
        return scores

    disturbed = run_search(model, [replace_catalog, processor], 5)
    assert torch.equal(disturbed, undisturbed)
    assert processor.items(disturbed) == [None] * 10
    assert all(30 <= int(item) < 60 for item in processor.items(run_search(model, [processor], 5)))


def test_surplus_beams_return_no_invalid_item():
    processor = SidLogitsProcessor(create_trie(2), TOKEN_IDS, 2)
    results = processor.items(run_search(create_tiny_model(), [processor], 6))
    assert set(results[:2]) == {"0", "1"}
    assert set(results) <= {"0", "1", None}


@pytest.mark.parametrize("seed", range(10))
def test_each_prompt_gets_the_top_items_that_pass_its_filters(seed):
    rng = np.random.default_rng(seed)
    model = create_tiny_model()
    trie = create_trie(40)
    exclude = [rng.choice(45, rng.integers(60)).tolist() for _ in PROMPTS]
    within = [Subset("stock", rng.choice(45, rng.integers(60))), None][:: rng.choice([-1, 1])]
    wide, narrow = (
        beam_search(model, create_inputs(), trie, TOKEN_IDS, beams, exclude=exclude, within=within) for beams in (40, 4)
    )
    for row, prompt in enumerate(PROMPTS):
        expected = [
            (item, score)
            for item, score in compute_exact_ranking(model, prompt, 40)
            if int(item) not in exclude[row] and (within[row] is None or item in within[row])
        ]
        assert wide[row] == expected
        assert len(dict(narrow[row])) == min(4, len(expected))
        assert all(beam in expected for beam in narrow[row])


@pytest.mark.parametrize("kind", ["decoder", "encoder-decoder"])
@pytest.mark.parametrize("levels", [1, 2, 3])
def test_where_and_levels_return_all_matching_prefixes_and_reach_the_ranker(kind, levels):
    item_ids = list(map(str, range(40)))
    trie = Trie.from_sids(item_ids, SIDS[:40], SIZES, attributes={"price": range(40)})
    ranker = Ranker(dict(zip(item_ids, map(tuple, SIDS[:40].tolist()), strict=True)), trained_on=range(20))
    ranker.set_attribute_source(trie)
    model = create_tiny_model(kind)
    where = [{"price": {"$lt": 9}}, {"price": {"$gt": 99}}]
    options = {"where": where, "exclude": [["0"], []], "levels": levels}
    beams = beam_search(model, create_inputs(), trie, TOKEN_IDS, 12, **options)
    expected = {tuple(SIDS[row, :levels].tolist()) if levels < 3 else str(row) for row in range(1, 9)}
    assert sorted(target for target, _ in beams[0]) == sorted(expected)
    assert beams[1] == []
    assert beams == beam_search(model, create_inputs(), trie, TOKEN_IDS[:levels], 12, **options)
    assert set(dict(ranker.rank(["30"], beams[0], k=20))) == set(item_ids[1:9])


def test_invalid_levels_and_per_prompt_where_without_num_beams_are_rejected():
    for levels in (0, -1, 4):
        with pytest.raises(InvalidInput, match="levels must be an integer from 1 to 3"):
            beam_search(create_tiny_model(), create_inputs(), create_trie(5), TOKEN_IDS, levels=levels)
    with pytest.raises(InvalidInput, match="need num_beams"):
        SidLogitsProcessor(create_trie(5), TOKEN_IDS, 2, where=[{}, {}])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("model_type", "sliding_window"),
    [("gpt2", None), ("llama", None), ("mistral", None), ("qwen2", None), ("qwen3", None), ("mistral", 3)],
)
def test_beam_search_matches_generate_and_computes_each_prompt_once(model_type, sliding_window, attention):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = {"vocab_size": 30, "bos_token_id": 0, "eos_token_id": EOS_TOKEN_ID, "pad_token_id": 0}
    config = AutoConfig.for_model(
        model_type, sliding_window=sliding_window, initializer_range=0.3, **sizes, **heads, **tokens
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    prompts = torch.tensor([[0, 0, 0, 2, 3], [4, 2, 9, 7, 8]])
    inputs = {"input_ids": prompts, "attention_mask": (prompts != 0).long()}
    trie = create_trie(120)
    exclude = [range(60), []]
    processor = SidLogitsProcessor(trie, TOKEN_IDS, 5, exclude=exclude, num_beams=14)
    options = {"num_beams": 14, "num_return_sequences": 14, "max_new_tokens": 3, "length_penalty": 0}
    output = model.generate(
        **inputs, **options, logits_processor=[processor], return_dict_in_generate=True, output_scores=True
    )
    expected = [
        [(item_id, pytest.approx(score, abs=1e-4)) for item_id, score in beams]
        for beams in processor.get_beams(output.sequences, output.sequences_scores)
    ]
    batch_sizes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, arguments: batch_sizes.append(len(arguments[0])))
    assert beam_search(model, inputs, trie, TOKEN_IDS, 14, exclude=exclude) == expected
    assert set(batch_sizes) == {2 * 14 if sliding_window else 2}


def test_the_ranker_applies_the_filters_that_were_given_to_the_search():
    model = create_tiny_model()
    trie = create_trie(120)
    ranker = Ranker({str(row): tuple(sid) for row, sid in enumerate(SIDS[:120].tolist())}, trained_on=range(40))
    even_items = Subset("even", range(0, 120, 2))

    def rank_parities(searched_trie, **filters):
        beams = beam_search(model, create_inputs(), searched_trie, TOKEN_IDS, 4, **filters)
        results = ranker.rank_many([range(20)] * 2, beams, k=20)
        return [{int(item_id) % 2 for item_id, _ in ranked} for ranked in results]

    assert rank_parities(trie, within=[even_items, None]) == [{0}, {0, 1}]
    assert rank_parities(trie, within=[Subset("empty"), even_items]) == [set(), {0}]
    assert rank_parities(trie, exclude=[iter(range(0, 120, 2)), []]) == [{1}, {0, 1}]
    assert rank_parities(trie.within(even_items)) == [{0}, {0}]


@pytest.mark.parametrize(("kind", "prompt_length"), [("decoder", 2), ("encoder-decoder", 1)])
@pytest.mark.parametrize("options", [{}, {"num_beams": 1, "do_sample": True}])
def test_fully_filtered_prompt_is_isolated_and_subsets_update_between_searches(kind, prompt_length, options):
    model = create_tiny_model(kind)
    stock = Subset("stock", [1, 2, 3])
    filters = {"exclude": [range(30), ["1"]], "within": stock, "num_beams": 5}
    processor = SidLogitsProcessor(create_trie(30), TOKEN_IDS, prompt_length, EOS_TOKEN_ID, **filters)
    for expected in ({"2", "3"}, {"7"}):
        results = processor.items(run_search(model, [processor], 5, max_new_tokens=4, **options))
        assert results[:5] == [None] * 5
        assert results[5] in expected
        assert set(results) <= {None, *expected}
        stock.replace([1, 7])


@pytest.mark.parametrize(
    ("beams", "max_new_tokens", "read_items"), [(5, 3, False), (5, 4, False), (1, 4, False), (1, 3, True)]
)
def test_reusing_a_processor_on_a_longer_prompt_is_rejected(beams, max_new_tokens, read_items):
    model = create_tiny_model()
    processor = SidLogitsProcessor(create_trie(30), TOKEN_IDS, 2, eos_token_id=EOS_TOKEN_ID)
    first = run_search(model, [processor], beams, max_new_tokens=max_new_tokens)
    if read_items:
        processor.items(first)
    # The hardest case to distinguish from a search in progress: the previous prompts, each with its own best item.
    for longer in (first[::beams, :5], torch.cat([to_tokens(SIDS[:2]), PROMPTS], dim=1)):
        with pytest.raises(InvalidInput, match="prompt_length is 2, but the prompt has 5"):
            run_search(model, [processor], beams, longer)
    assert None not in processor.items(run_search(model, [processor], beams))


@pytest.mark.parametrize(
    ("kind", "defaults", "cause"),
    [
        ("decoder", {"do_sample": True, "top_k": 3, "repetition_penalty": 1.3}, "do_sample=False"),
        ("decoder", {"do_sample": True, "top_p": 0.2, "temperature": 0.7}, "do_sample=False"),
        ("decoder", {"suppress_tokens": TOKEN_IDS[2]}, "suppress_tokens"),
        ("decoder", {"forced_eos_token_id": EOS_TOKEN_ID}, "forced_eos_token_id=None"),
        ("bart", {}, "forced_eos_token_id=None"),
        (
            "bart",
            {"forced_bos_token_id": 3, "min_length": 56, "length_penalty": 2.0},
            "forced_bos_token_id=None",
        ),
    ],
)
def test_incompatible_settings_are_reported_by_the_processor_and_overridden_by_beam_search(kind, defaults, cause):
    model = create_tiny_model(kind)
    trie = create_trie(150)
    baseline = beam_search(model, create_inputs(), trie, TOKEN_IDS, 50)
    model.generation_config.update(**defaults)
    processor = SidLogitsProcessor(trie, TOKEN_IDS, 2 if kind == "decoder" else 1)
    with pytest.raises(InvalidInput, match=cause):
        processor.items(run_search(model, [processor], 50))
    results = beam_search(model, create_inputs(), trie, TOKEN_IDS, 50)
    assert [len(dict(beams)) for beams in results] == [50, 50]
    assert (results == baseline) == ("forced_bos_token_id" not in defaults)


def test_the_fixes_that_the_errors_name_work_for_bart():
    model = create_tiny_model("bart")
    processor = SidLogitsProcessor(create_trie(30), TOKEN_IDS, 2, eos_token_id=EOS_TOKEN_ID)
    assert None not in processor.items(run_search(model, [processor], 5, forced_bos_token_id=3, max_new_tokens=5))


def test_too_small_max_new_tokens_is_reported():
    processor = SidLogitsProcessor(create_trie(30), TOKEN_IDS, 2)
    with pytest.raises(InvalidInput, match="only 2 follow the prompt; raise max_new_tokens"):
        processor.items(run_search(create_tiny_model(), [processor], 5, max_new_tokens=2))


def test_embeddings_that_were_not_resized_are_reported():
    model = create_tiny_model()
    trie = create_trie(30)
    model.resize_token_embeddings(5)
    for call in (
        lambda: sid_token_ids(TOKENIZER, SIZES, model),
        lambda: run_search(model, [SidLogitsProcessor(trie, TOKEN_IDS, 2)], 2),
        lambda: beam_search(model, create_inputs(to_tokens(SIDS[:2])), trie, TOKEN_IDS),
    ):
        with pytest.raises(InvalidInput, match="resize_token_embeddings"):
            call()


def test_sid_text_matches_the_export_format():
    assert sid_text([(1, 20, 3), None, "4-5-6"]) == "<a_1><b_20><c_3><a_4><b_5><c_6>"


def test_invalid_filters_and_padding_are_rejected():
    model = create_tiny_model()
    trie = create_trie(30)
    with pytest.raises(InvalidInput, match="need num_beams"):
        SidLogitsProcessor(trie, TOKEN_IDS, 2, exclude=[["1"], ["2"]])
    with pytest.raises(InvalidInput, match="4 entries for a batch of 2"):
        run_search(model, [SidLogitsProcessor(trie, TOKEN_IDS, 2, exclude=[[]] * 4, num_beams=4)], 4)
    with pytest.raises(InvalidInput, match="cannot be used with a snapshot"):
        beam_search(model, create_inputs(), trie.snapshot(), TOKEN_IDS, within=Subset("stock"))
    with pytest.raises(InvalidInput, match="padding_side"):
        beam_search(model, create_inputs() | {"attention_mask": torch.tensor([[1, 1], [1, 0]])}, trie, TOKEN_IDS)
    results = beam_search(model, create_inputs(), create_trie(2).snapshot(), TOKEN_IDS, 1, exclude=[["0"], ["1"]])
    assert [list(dict(beams)) for beams in results] == [["1"], ["0"]]


def test_invalid_arguments_are_rejected():
    with pytest.raises(InvalidInput, match="lacks '<c_4>'"):
        sid_token_ids(TOKENIZER, (12, 4, 5))
    with pytest.raises(InvalidInput, match="distinct token ids"):
        SidLogitsProcessor(create_trie(5), TOKEN_IDS[:2], 2)
    for trie, prompt_length, message in (
        (create_trie(5), 1, "prompt_length is 1"),
        (create_trie(0), 2, "no items"),
    ):
        with pytest.raises(InvalidInput, match=message):
            run_search(create_tiny_model(), [SidLogitsProcessor(trie, TOKEN_IDS, prompt_length)], 2)


def test_the_example_recommends_items_that_arrived_while_it_ran(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "live_decoding.py"))
    assert any(int(item.removeprefix("sku")) >= 200 for item in capsys.readouterr().out.split())
