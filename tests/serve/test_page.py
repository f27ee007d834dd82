"""The front page in headless Chromium."""

import shutil
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

import rnnhub
from tests.serve.clients import MARKUP, UNTRUSTED_NAME, WAV

CHROMIUM = shutil.which("chromium")
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]
FLAGS += ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]  # a microphone that beeps
TIMEOUT_MILLISECONDS = 120_000  # the first response may require kernel compilation

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH"),
    pytest.mark.xdist_group("serve"),
]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS) as launched:
        yield launched


@pytest.fixture
def page(browser, address):
    """A page that fails the test on a script error, a content security policy violation or an external request."""
    errors = []
    with browser.new_page(base_url=address) as page:
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "status of 4" in line.text or errors.append(line.text))
        page.on(
            "request",
            lambda request: request.url.removeprefix("blob:").startswith(address) or errors.append(request.url),
        )
        yield page
        assert page.evaluate("window.ran") is None
    assert not errors


def wait_for_output(page):
    (output := page.locator(".output[aria-busy=false]")).wait_for()
    return output


def open_model_page(page, name):
    page.goto(f"/#{quote(name)}")
    expect(page.locator(".model > h1")).to_have_text(name)
    page.locator(".output").wait_for()


def submit_text(page, name, text):
    open_model_page(page, name)
    page.fill("textarea", text)
    return wait_for_output(page)


def test_index_filters_models_and_opens_card(page, app):
    page.goto("/")
    names = page.locator(".tile:visible h2")
    expect(names).to_have_text(list(app.state.models))
    page.get_by_label("Task").select_option("tagging")
    page.get_by_label("Language").select_option("zh")
    expect(names).to_have_text([entry.name for entry in rnnhub.list_models("tagging", "zh")])
    page.get_by_label("Search models").fill("PEOPLE chinese")
    expect(names).to_have_text(["ner-zh"])
    names.click()
    expect(page.locator(".card table")).to_contain_text(
        rnnhub.list_models("tagging", "zh")[0].about.scores[0].format_value(())
    )
    page.go_back()
    page.get_by_label("Search models").fill("no such thing")
    expect(page.get_by_text("No model matches.")).to_be_visible()


def test_tagging_widget_uses_code_point_offsets_and_escapes_markup(page):
    output = submit_text(page, "ner-en", text := "😀😀 Angela Merkel visited 🇫🇷 Paris.\n" + MARKUP)
    assert output.locator("mark").all_text_contents()[:2] == ["Angela Merkel", "Paris"]
    assert output.locator(".tagged").text_content() == text
    assert not output.locator("img").count()
    page.fill("textarea", "x " * 30_000)
    expect(page.get_by_role("alert")).to_contain_text("the limit is 50,000")
    expect(submit_text(page, "slots-en", "Play some jazz").locator(".bars")).to_contain_text("PlayMusic")


def test_widget_ignores_stale_response(page):
    output, pending_routes = submit_text(page, "sentiment-en", "Fine."), []
    page.route("**/models/*", lambda route: pending_routes.append(route), times=1)
    with page.expect_request("**/models/*"):
        page.fill("textarea", "Wonderful!")
    page.fill("textarea", "Awful, dull and broken.")
    wait_for_output(page)
    pending_routes[0].fulfill(json=[[{"label": "late", "score": 1}]])
    page.wait_for_timeout(200)
    expect(output.locator("li").first).to_contain_text("negative")


def test_page_escapes_untrusted_name_labels_and_card(page):
    open_model_page(page, UNTRUSTED_NAME)
    expect(wait_for_output(page).locator(".bars")).to_contain_text(MARKUP)
    expect(page.locator(".summary")).to_have_text(MARKUP)
    expect(page.locator(".card")).to_contain_text("<script>window.ran = 1</script>")
    expect(page.locator(".card a")).to_have_attribute("href", "https://example.org/page")
    assert not page.locator("main :is(img, script)").count()


def test_generation_widget_matches_pipeline(page):
    output = submit_text(page, "lm-shakespeare", "My lord")
    for seed in (0, 1):
        (expected,) = rnnhub.pipeline("lm-shakespeare")("My lord", max_new_tokens=240, temperature=0.8, seed=seed)
        assert output.text_content() == expected["generated_text"]
        page.get_by_text("Write another").click()


def test_widgets_render_attention_tree_and_similarity(page):
    output = submit_text(page, "translate-de-en", text := "Ein Hund rennt.")
    (attention,) = rnnhub.pipeline("translate-de-en")(text, output_attentions=True)[0]["attentions"]
    weights = output.locator("td").evaluate_all("cells => cells.map(cell => +cell.style.getPropertyValue('--share'))")
    assert weights == pytest.approx([weight for row in attention["weights"] for weight in row], abs=1e-5)

    output = submit_text(page, "sentiment-tree-en", "😀 A <b> fine film")
    words = output.locator("svg text").all_text_contents()
    assert words == ["😀", "A", "<", "b", ">", "fine", "film"]
    assert output.locator("circle").count() == 2 * len(words) - 1

    first, second = rnnhub.pipeline("autoencoder-en").encode(lines := ["The dog ran.", "The cat ran."])
    expect(submit_text(page, "autoencoder-en", "\n".join(lines))).to_contain_text(
        f"{first @ second:.2f} like the first"
    )


def test_forecast_widget_accepts_typed_numbers_and_file(page):
    for text, last in {"10, 20, 30 40": 3, "10,20,30": 2}.items():
        output = submit_text(page, "forecast-sunspots", text)
        expect(output.locator(".times span").last).to_have_text(str(last + 24))
    table = b"month,Sunspots\n2020-01,5\n2020-02,\n2020-03,9\n"
    page.set_input_files("input[type=file]", {"name": "a.csv", "mimeType": "text/csv", "buffer": table})
    page.get_by_label("Steps").fill("2")
    expect(output.locator(".times span")).to_have_text(["2020-01-01", "2020-03-01", "2020-05-01"])
    assert len(output.locator(".ahead").get_attribute("points").split()) == 1 + 2
    expect(output).to_contain_text("1 of 3 values are missing")


def test_sequence_widget_shows_warnings(page):
    expect(submit_text(page, "signals", "level,noise\n1000,0\n2000,0")).to_contain_text("'level' are far from")


def test_speech_widget_accepts_file_and_microphone(page, model_directories):
    open_model_page(page, "two-way")
    with page.expect_request("**/models/*") as upload:
        page.set_input_files("input[type=file]", {"name": "a.wav", "mimeType": "audio/wav", "buffer": WAV})
    assert upload.value.post_data_json["stream"]
    expect(wait_for_output(page)).to_have_text(rnnhub.pipeline(model_directories["two-way"])(WAV)["text"])

    page.set_input_files("input[type=file]", {"name": "a.txt", "mimeType": "audio/wav", "buffer": b"words"})
    expect(page.get_by_role("alert")).to_contain_text("a.txt is not audio")

    page.get_by_role("button", name="Record", exact=True).click()
    page.locator(".partial").wait_for()
    page.get_by_role("button", name="Stop").click()
    expect(wait_for_output(page).locator(".prose:not(.partial)")).to_be_visible()


def test_each_widget_responds_and_fits_mobile_viewport(page, app):
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    for name in app.state.models:
        open_model_page(page, name)
        if page.locator("textarea").count():
            assert not wait_for_output(page).locator(".problem").count(), name
        assert page.evaluate("document.documentElement.scrollWidth") == 360, name


def test_api_docs_list_parameters_and_routes(page):
    page.goto("/docs")
    page.get_by_text("Language modeling").click()
    expect(page.get_by_role("row", name="parameters.num_return_sequences integer, up to 16")).to_be_visible()
    expect(page.get_by_role("heading", name="GET /health")).to_be_visible()
