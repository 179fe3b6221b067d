import pytest


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("trainer: {max_steps: 3}\ntrainer: {checkpoint_every: 2}", "twice"),
        ("trainer: {max_steps: 3}\ntrainer.max_steps: 4", "twice"),
        ("data: {batch_size: 1000000000}", "4096"),
        ("model: {lora_rank: 1000000000}", "1024"),
        ("model: &a {lr: *a}", "alias"),
    ],
)
def test_duplicate_keys_excessive_values_and_aliases_are_rejected(
    run_cli_expect_error, tmp_path, text, expected_message
):
    config_path = tmp_path / "invalid.yaml"
    config_path.write_text(text)
    message = run_cli_expect_error("fit", "--config", config_path, "--print_config")
    assert expected_message in message
    assert config_path.name in message
