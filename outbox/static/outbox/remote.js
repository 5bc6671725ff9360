// Keeps the unsaved edits on a remote's page. Test runs without leaving the page, and the other buttons ask first.
"use strict";
{
  const texts = document.currentScript.dataset;
  const buttons = document.querySelector(".outbox-notice form");
  let isEdited = Boolean(document.querySelector(".errornote"));
  document.getElementById("remote_form")?.addEventListener("input", () => (isEdited = true));

  const line = (className, textContent) => Object.assign(document.createElement("li"), { className, textContent });

  async function test(button) {
    const body = new FormData(buttons, button);
    const list = Object.assign(document.createElement("ul"), { className: "messagelist", role: "status" });
    button.disabled = true;
    // The buttons are named "action", which hides the form's property of that name.
    const html = await fetch(buttons.getAttribute("action"), { method: "POST", body }).then((reply) => reply.text(), () => "");
    const said = new DOMParser().parseFromString(html, "text/html").querySelectorAll(".messagelist li");
    list.append(...(said.length ? [...said, line("warning", texts.tested)] : [line("error", texts.failed)]));
    document.querySelector(".messagelist")?.remove();
    document.getElementById("content").before(list);
    list.scrollIntoView({ block: "nearest" });
    button.disabled = false;
  }

  buttons?.addEventListener("submit", (event) => {
    if (!isEdited) return;
    const isTest = event.submitter.value === "test";
    if (isTest || !confirm(texts.leave)) event.preventDefault();
    if (isTest) test(event.submitter);
  });
}
