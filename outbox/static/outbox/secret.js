// A new signing secret is made here, in the browser, so that no reply of the server ever contains one.
"use strict";
document.addEventListener("DOMContentLoaded", () => {
  for (const input of document.querySelectorAll("input[data-generate]")) {
    const button = Object.assign(document.createElement("button"), {
      type: "button",
      className: "button",
      textContent: input.dataset.generate,
    });
    button.addEventListener("click", () => {
      input.type = "text";
      input.value = "whsec_" + btoa(String.fromCharCode(...crypto.getRandomValues(new Uint8Array(32))));
      input.select();
    });
    input.after(button);
  }
});
