"""What a user does in the console."""

from playwright.sync_api import expect


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()


def row(page, row_id):
    return page.locator(f"li[data-id={row_id}]")


def tab(page, name):
    page.locator("#tabs").get_by_role("link", name=name).click()


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def prepare_upload(page, kind, file, **fields):
    form = page.locator("#upload")
    form.get_by_role("radio", name=kind).check()
    form.get_by_label("Files").set_input_files(file)
    for label, value in fields.items():
        form.get_by_label(label, exact=True).fill(value)


def _answer_to(page, form, button):
    with page.expect_response(lambda response: response.request.method == "POST") as sent:
        press(page.locator(form), button)
    return sent.value.json()


def upload(page, kind, file, **fields):
    """Returns the id."""
    prepare_upload(page, kind, file, **fields)
    return _answer_to(page, "#upload", "Upload").get("id")


def field(page, name):
    return page.locator(f"#start fieldset:enabled [name='{name.replace('require_', 'require.')}']")


def fill_job(page, task, **fields):
    page.get_by_label("Task").select_option(label=task)
    for name, value in fields.items():
        if not (found := field(page, name)).is_visible():
            page.locator("#start fieldset:enabled summary").click()
        is_choice = found.evaluate("each => each.tagName") == "SELECT"
        found.select_option(value) if is_choice else found.fill(value)


def start(page, task, **fields):
    """Returns what the service answered."""
    fill_job(page, task, **fields)
    answer = _answer_to(page, "#start", "Start")
    expect(page.get_by_role("button", name="Start", exact=True)).to_be_enabled()
    return answer


def saved(page, within, button):
    with page.expect_download() as download:
        press(within, button)
    return download.value
