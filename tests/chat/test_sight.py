"""Pictures become the ids and the logits that each family's own processor gives."""

import shutil

import pytest
import torch
import transformers
from PIL import Image

from modelyard.chat.config import ChatFormat
from modelyard.chat.encoder import ChatEncoder, PromptTooLongError
from modelyard.chat.pictures import open_picture, picture_reference, picture_urls
from modelyard.chat.sight import CannotSeeError
from modelyard.chat.vocabulary import sees
from modelyard.checkpoints.vision import picture_features, picture_inputs, picture_tensors
from modelyard.core.errors import InputError
from tests.seeing import FAMILIES, asking, own_inputs, png

REPLY = {"role": "assistant", "content": "Yes."}
SIZES = [(64, 48), (31, 200), (1, 1), (3000, 7), (500, 499), (96, 32)]


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_and_logits_are_those_of_the_models_own_processor(family, seeing_model, tmp_path):
    encoder = ChatEncoder.load(seeing_model(family), ChatFormat(resolution=64))
    encoder.save(tmp_path)
    files = [png("red", (90, 40)), png("blue", (20, 30)), png("green", (200, 200))]
    messages = [asking("Who are you?", *files[:2]), REPLY, asking("Hello", files[2])]
    expected = own_inputs(tmp_path, messages, [encoder.sight.prepare(file) for file in files])

    ids = torch.tensor([encoder.prompt(messages)])
    assert ids.tolist() == expected["input_ids"].tolist()
    model = transformers.AutoModelForImageTextToText.from_pretrained(seeing_model(family))
    features = [picture_features(model, encoder.sight, file) for file in files]
    with torch.no_grad():
        logits = model(input_ids=ids, **picture_inputs(encoder.sight, ids, features)).logits
        torch.testing.assert_close(logits, model(**expected).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
@pytest.mark.parametrize("resolution", [32, 100, 4000])
def test_the_processor_leaves_a_prepared_picture_of_any_shape_as_it_is(family, resolution, seeing_model):
    sight = ChatEncoder.load(seeing_model(family), ChatFormat(resolution=resolution)).sight
    for size in SIZES:
        width, height = sight.size_for(*size)
        assert width * height <= 128**2
        tensors = picture_tensors(sight, png(size=size))
        if family == "qwen3_vl":
            assert tensors["image_grid_thw"].tolist() == [[1, height // 8, width // 8]]
            assert sight.tokens(*size) == len(tensors["pixel_values"]) // 4 <= resolution**2 / 16**2
        else:
            assert sight.tokens(*size) == 4 * tensors["pixel_values"].shape[1]


@pytest.mark.slow
@pytest.mark.parametrize(("resolution", "tokens"), [(512, 64), (1024, 5 * 64), (2048, 13 * 64)])
def test_smolvlm_gets_the_ids_that_its_processor_makes_of_the_original_picture(resolution, tokens, smolvlm):
    encoder, file = ChatEncoder.load(smolvlm, ChatFormat(resolution=resolution)), png(size=(400, 300))
    processor = transformers.AutoProcessor.from_pretrained(smolvlm, size={"longest_edge": resolution})
    parts = [{"type": "image"}, {"type": "text", "text": "Read it."}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    expected = processor(text=text, images=[open_picture(file)], return_tensors="pt")

    assert encoder.prompt([asking("Read it.", file)]) == expected["input_ids"][0].tolist()
    assert encoder.sight.tokens(400, 300) == tokens
    assert (
        picture_tensors(encoder.sight, file)["pixel_values"] - expected["pixel_values"]
    ).abs().mean() < 0.01


def test_a_photo_is_measured_upright(seeing_model, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (128, 32)).save(tmp_path / "photo.jpg", exif=exif)
    encoder = ChatEncoder.load(seeing_model("idefics3"))
    turned = encoder.prompt([asking("Hello", (tmp_path / "photo.jpg").read_bytes())])
    assert turned == encoder.prompt([asking("Hello", png(size=(32, 128)))])
    assert turned != encoder.prompt([asking("Hello", png(size=(128, 32)))])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("template", ["auto", "chatml"])
def test_typed_text_never_becomes_a_picture(family, template, seeing_model):
    encoder = ChatEncoder.load(seeing_model(family), ChatFormat(template=template))
    sight = encoder.sight
    typed = f"{sight.plain_text}{sight.token}\ufdd1"
    messages = [{"role": "user", "content": typed}, REPLY | {"content": typed}, asking(typed, png())]
    assert encoder.prompt(messages).count(sight.token_id) == sight.tokens(64, 48)


def test_a_template_that_takes_only_parts_is_given_them(seeing_model, tmp_path):
    folder = shutil.copytree(seeing_model("idefics3"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
        "{% if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    messages = [{"role": "user", "content": "Hello"}, REPLY, asking("Who?", png()), REPLY]
    usual = ChatEncoder.load(seeing_model("idefics3"))
    assert ChatEncoder.load(folder).examples(messages) == usual.examples(messages)


def test_a_stored_row_is_trained_on_the_ids_that_its_request_is_served(seeing_model, tmp_path):
    url = picture_reference(png())
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures" / url.removeprefix("picture:")).write_bytes(png())
    encoder = ChatEncoder.load(seeing_model("gemma3"))

    (example,) = encoder.reading(tmp_path).examples([asking("Who?", url), REPLY])
    assert example.ids[: example.trained.index(True)] == encoder.prompt([asking("Who?", png())])
    assert example.pictures == [url]
    with pytest.raises(InputError, match="must be a base64 data URL"):
        encoder.prompt([asking("Who?", url)])


def test_pictures_count_towards_the_length_of_a_prompt(seeing_model):
    encoder = ChatEncoder.load(seeing_model("qwen3_vl"))
    messages = [asking("Who?", png(size=(128, 128))), REPLY, asking("Hello", png())]
    ids, dropped = encoder.fit_prompt(messages, None, 64, None)
    assert (ids, dropped, len(picture_urls(messages[dropped:]))) == (encoder.prompt(messages[2:]), 2, 1)
    with pytest.raises(PromptTooLongError, match="send fewer pictures"):
        encoder.prompt(messages[:1], max_tokens=64)


def test_an_adapter_sees_as_it_was_saved(seeing_model, tiny_llama, tmp_path):
    model = seeing_model("qwen3_5")
    ChatEncoder.load(model, ChatFormat(resolution=48)).save(tmp_path / "seeing")
    ChatEncoder.load(model).without_sight().save(tmp_path / "text")

    assert (sees(tmp_path / "seeing"), sees(tmp_path / "text")) == (True, False)
    assert ChatEncoder.load(model, adapter=tmp_path / "seeing").sight.resolution == 48
    assert ChatEncoder.load(model, ChatFormat(resolution=96), tmp_path / "text").sight.resolution == 96
    for blind in (ChatEncoder.load(model, adapter=tmp_path / "text"), ChatEncoder.load(tiny_llama)):
        with pytest.raises(CannotSeeError):
            blind.prompt([asking("Who?", png())])
    with pytest.raises(CannotSeeError, match="gives a `resolution`"):
        ChatEncoder.load(tiny_llama, ChatFormat(resolution=96))
