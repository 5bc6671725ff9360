// The portal works without this. It adds local times, copying, reloading, and ticks that cover their groups.
"use strict";

const format = new Intl.DateTimeFormat(document.documentElement.lang || undefined, {
  dateStyle: "medium",
  timeStyle: "medium",
});
for (const time of document.querySelectorAll(".wh time")) {
  time.title = time.textContent;
  time.textContent = format.format(new Date(time.dateTime));
}

for (const button of navigator.clipboard ? document.querySelectorAll(".wh [data-copy]") : []) {
  const label = button.textContent;
  button.hidden = false;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(document.getElementById(button.dataset.copy).textContent);
    button.textContent = button.dataset.copied;
    setTimeout(() => (button.textContent = label), 2000);
  });
}

// A reload would cancel a navigation that has begun, or clear a selection.
if (document.querySelector(".wh [data-reload]")) {
  const timer = setInterval(() => getSelection().isCollapsed && location.reload(), 2000);
  addEventListener("beforeunload", () => clearInterval(timer));
}

// A ticked pattern covers the boxes beneath it, which are then neither offered nor sent.
for (const picker of document.querySelectorAll(".wh-picker")) {
  const update = () => {
    for (const box of picker.querySelectorAll("input")) {
      box.disabled = box.indeterminate = box.matches(".wh-group:has(> label > :checked) > div input");
    }
  };
  picker.addEventListener("change", update);
  update();
}
