// Gives each cell its column's name, so that a narrow screen can show a row as a card, and lets long text wrap.
"use strict";
// A page that we show in English still loads Django's script catalogue in the user's language.
if (document.documentElement.lang === "en" && window.django?.catalog) django.catalog = {};
document.addEventListener("DOMContentLoaded", () => {
  // Only long text may break anywhere. If every cell could, short words would be broken to make room for it.
  for (const cell of document.querySelectorAll(".outbox-page #content tbody :is(td, th)")) {
    cell.classList.toggle("outbox-long", cell.textContent.trim().length > 30);
  }
  for (const table of document.querySelectorAll(".outbox-page #result_list, .outbox-page .outbox-table table")) {
    const names = Array.from(table.tHead.rows[0].cells, (cell) => cell.textContent.trim());
    for (const row of table.tBodies[0].rows) {
      for (const cell of row.cells) {
        cell.dataset.label = names[cell.cellIndex];
        cell.classList.toggle("outbox-blank", !cell.children.length && ["", "-"].includes(cell.textContent.trim()));
      }
    }
    table.classList.add("outbox-cards");
  }
});
