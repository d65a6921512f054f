"""`export --tokenizer` on a directory that transformers wrote."""

import json

from click.testing import CliRunner
from safetensors import safe_open
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast, Qwen3Config

from sidstream.cli import cli
from sidstream.files.sid_table import write_parquet
from tests.files.export.test_engines import make_table, read_json

# What vllm-gr's `compute_tokenizer_digest` returns for the tokenizer below.
TOKENIZER_DIGEST = "sha256:777a8ad0090044a2beabe3ef0473439925aefe44eea8d2643d8bf867124e70b9"


def test_a_tokenizer_with_the_exported_tokens_fits_every_engine(tmp_path):
    table = make_table()
    write_parquet(table, tmp_path / "sids.parquet")
    output_directory = tmp_path / "export"
    model_directory = tmp_path / "model"

    def run_export(*arguments):
        arguments = ["export", tmp_path / "sids.parquet", "-o", output_directory, "--format", "flashrec", *arguments]
        return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)

    assert run_export().exit_code == 0
    model_directory.mkdir()
    assert "cannot load --tokenizer" in run_export("--tokenizer", model_directory).output
    backend = Tokenizer(WordLevel({"[UNK]": 0, "[EOS]": 1, "商品": 2}, unk_token="[UNK]"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]", eos_token="[EOS]")
    tokenizer.add_tokens(read_json(output_directory / "tokens.json"))
    tokenizer.save_pretrained(model_directory)
    Qwen3Config(vocab_size=64).save_pretrained(model_directory)

    result = run_export("--format", "vllm-gr", "--format", "nvidia-sid-gr", "--tokenizer", model_directory)
    assert "--catalog-allow-duplicate-token-paths" in result.output
    first_record = json.loads((output_directory / "nvidia_sid_gr.jsonl").read_bytes().splitlines()[0])
    assert first_record["token_ids"] == (table.sids[0, :3] + [3, 15, 20]).tolist()
    with safe_open(output_directory / "table.safetensors", "numpy") as file:
        assert (file.metadata()["vocab_size"], file.metadata()["tokenizer_digest"]) == ("64", TOKENIZER_DIGEST)
        assert file.get_tensor("first_token_ids").tolist() == [*range(3, 15), 3, 14]
