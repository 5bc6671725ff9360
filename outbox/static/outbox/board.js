// Refreshes the board in place. Nodes are updated, not replaced, which preserves focus, scroll and hover.
"use strict";
{
  const EVERY = 5000;
  const board = document.getElementById("outbox-board");
  const pause = document.getElementById("outbox-pause");
  const offline = document.getElementById("outbox-offline");
  const title = document.title;
  const url = new URL(location.href);
  url.searchParams.set("refresh", "");
  let timer;

  const alike = (a, b) => a.nodeName === b.nodeName && (a.id ?? "") === (b.id ?? "");

  function morph(node, wanted) {
    if (node.isEqualNode(wanted)) return;
    if (node.nodeType !== Node.ELEMENT_NODE) {
      node.nodeValue = wanted.nodeValue;
      return;
    }
    for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of wanted.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    // Old nodes are dropped and new ones put in, but none is moved: moving a node takes its focus.
    const children = (parent) => [...parent.childNodes].filter((child) => child.nodeValue?.trim() !== "");
    let rest = children(node);
    for (const child of children(wanted)) {
      const at = child.id ? rest.findIndex((each) => alike(each, child)) : rest.length && alike(rest[0], child) ? 0 : -1;
      if (at < 0) {
        node.insertBefore(child, rest[0] ?? null).after(" ");
        continue;
      }
      for (const gone of rest.slice(0, at)) drop(gone);
      morph(rest[at], child);
      rest = rest.slice(at + 1);
    }
    rest.forEach(drop);
  }

  function drop(node) {
    if (node.nextSibling?.nodeValue?.trim() === "") node.nextSibling.remove();
    node.remove();
  }

  const isPaused = () => {
    const selection = getSelection();
    return pause.ariaPressed === "true" || (!selection.isCollapsed && board.contains(selection.anchorNode));
  };

  async function refresh() {
    const started = Date.now();
    clearTimeout(timer);
    if (!isPaused()) {
      try {
        const reply = await fetch(url, { redirect: "error", signal: AbortSignal.timeout(30000) });
        const wanted = new DOMParser().parseFromString(await reply.text(), "text/html").getElementById(board.id);
        offline.hidden = Boolean(wanted);
        if (wanted && !isPaused()) morph(board, wanted);
      } catch {
        offline.hidden = false;
      }
    }
    scheduleRefresh(Date.now() - started);
  }

  // Refresh less often when the server is slow or the tab is in the background.
  function scheduleRefresh(took) {
    document.title = (offline.hidden ? board.dataset.tab : "(?) ") + title;
    clearTimeout(timer);
    timer = setTimeout(refresh, Math.max(document.hidden ? 12 * EVERY : EVERY, Math.min(5 * took, 12 * EVERY)));
  }

  pause.hidden = false;
  pause.addEventListener("click", () => {
    pause.ariaPressed = String(pause.ariaPressed !== "true");
    refresh();
  });
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  scheduleRefresh(0);
}
