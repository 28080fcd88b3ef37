// What htmx does not do by itself: dropping files, the keys in captions, and keeping unsaved work.
"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const on = (type, selector, act) =>
  document.addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) act(element, event);
  });

// The cookie has the token now, so it need not stay in the address bar or the history.
if (new URLSearchParams(location.search).has("token")) {
  const address = new URL(location);
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}

// Messages.

const notice = document.getElementById("notice");

function complain(text, isOfConnection = false) {
  const message = Object.assign(document.createElement("div"), { className: "message error", textContent: text });
  message.role = "alert";
  message.toggleAttribute("data-connection", isOfConnection);
  notice.replaceChildren(message);
}

on("click", "[data-dismiss]", () => notice.replaceChildren());
document.addEventListener("htmx:sendError", () =>
  complain("Safelight does not answer. Runs go on without it. Start safelight ui again, and open its new link.", true));
document.addEventListener("htmx:responseError", (event) => complain(event.detail.xhr.responseText, true));
on("htmx:beforeSend", "[hx-post]", (element, event) => {  // a new try makes the last refusal void
  if (event.target === element) notice.querySelector(".error")?.remove();
});
document.addEventListener("htmx:afterRequest", (event) => {
  if (event.detail.successful) notice.querySelector("[data-connection]")?.remove();
});
document.addEventListener("htmx:afterSettle", () => {
  for (const link of all("a[data-click]")) {
    link.removeAttribute("data-click");
    link.click();
  }
});

// A live page is asked for as a whole. Only its parts that differ are replaced, and what is open stays open.

const lastSeen = new Map();
let wasOpen = [];
document.addEventListener("htmx:oobBeforeSwap", (event) => {
  const { target, fragment } = event.detail;
  const html = (fragment.firstElementChild ?? fragment).outerHTML;
  event.detail.shouldSwap = lastSeen.get(target.id) !== html;
  lastSeen.set(target.id, html);
});
document.addEventListener("htmx:beforeSwap", () => (wasOpen = all("details[id][open]").map((each) => each.id)));
document.addEventListener("htmx:afterSwap", () => {
  for (const id of wasOpen) document.getElementById(id)?.setAttribute("open", "");
});
on("htmx:beforeRequest", "[hx-trigger*=every]", (_, event) => {
  if (document.hidden && !event.detail.requestConfig.triggeringEvent) event.preventDefault();
});

// Adding files.

async function filesIn(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return [new File([file], entry.fullPath.slice(1))];
  }
  const reader = entry.createReader(), found = [];
  for (let batch; (batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length; )
    for (const inner of batch) found.push(...(await filesIn(inner)));
  return found;
}

function filesChosen(zone) {
  const inputs = all("input", zone), files = inputs.flatMap((input) => [...input.files]);
  const bytes = files.reduce((sum, file) => sum + file.size, 0);
  if (files.length > zone.dataset.mostFiles || bytes > zone.dataset.mostBytes) {
    for (const input of inputs) input.value = "";
    complain(`The app takes ${zone.dataset.limits}. Nothing was added.`);
  } else if (!("sends" in zone.dataset)) {
    zone.querySelector("[data-chosen]").textContent = `${files.length} ${files.length === 1 ? "file is" : "files are"} chosen.`;
  } else if (files.length) {
    zone.closest("form").requestSubmit();
  }
}

const zone = document.querySelector("[data-drop]");
if (zone) {  // the whole window takes a drop, or a miss would open the photo in the app's place
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  let isOwnPicture = false;
  document.addEventListener("dragstart", () => (isOwnPicture = true));
  document.addEventListener("dragend", () => (isOwnPicture = false));
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event) || isOwnPicture) return;
    event.preventDefault();
    zone.classList.add("over");
  });
  document.addEventListener("dragleave", () => zone.classList.remove("over"));
  document.addEventListener("drop", async (event) => {
    if (!hasFiles(event) || isOwnPicture) return;
    event.preventDefault();
    zone.classList.remove("over");
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    const dropped = items.map((item) => (item.webkitGetAsEntry() ? filesIn(item.webkitGetAsEntry()) : [item.getAsFile()]));
    const input = zone.querySelector("input"), chosen = new DataTransfer();
    for (const file of [...input.files, ...(await Promise.all(dropped)).flat()]) chosen.items.add(file);
    input.files = chosen.files;
    filesChosen(zone);
  });
  zone.addEventListener("change", () => filesChosen(zone));
  const form = zone.closest("form"), bar = zone.querySelector("progress");
  form.addEventListener("htmx:beforeSend", (event) => {
    bar.hidden = false;
    event.detail.xhr.upload.onprogress = ({ loaded, total }) => (bar.value = loaded / total);
  });
  form.addEventListener("htmx:afterRequest", () => {
    bar.hidden = true;
    if ("sends" in zone.dataset) for (const input of all("input", zone)) input.value = "";
  });
}

// A new project has one base model: the one that is ticked, or the one that is typed.
on("change", "input[name=model]", (radio) => (radio.form.own_model.value = ""));
on("input", "#own_model", (field) => {
  for (const [index, radio] of all("input[name=model]").entries()) radio.checked = !field.value && index === 0;
});

// Captions. `defaultValue` is the text that was last loaded or saved.

const isEdited = (field) => field.value !== field.defaultValue;
const unsavedCaptions = () => all(".caption").filter((form) => isEdited(form.caption));
let afterSaving = null;

on("focusout", ".caption textarea", (field) => {
  if (isEdited(field) && !field.form.querySelector(".unsaved blockquote")) field.form.requestSubmit();
});
on("htmx:afterRequest", ".caption", (form, event) => {
  if (event.detail.successful && form.querySelector(".saved")) {
    const typed = form.caption.value;
    form.caption.defaultValue = event.detail.requestConfig.formData.get("caption");
    if (form.caption.value !== typed) form.caption.value = typed;
    if (afterSaving && !unsavedCaptions().length) afterSaving();
  } else {
    afterSaving = null;
  }
});
on("click", "[data-take]", (button) => {
  const form = button.form;
  form.caption.value = form.caption.defaultValue = form.querySelector("blockquote").textContent;
  form.version.value = button.dataset.take;
  form.querySelector(".state").replaceChildren(form.version);
  form.querySelector(".state").classList.remove("unsaved");
  form.caption.focus();
});
on("keydown", ".caption textarea", (field, event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") field.value = field.defaultValue;
  const isEnter = event.key === "Enter" && !event.shiftKey;
  const step = isEnter || (event.altKey && event.key === "ArrowDown") ? 1 : event.altKey && event.key === "ArrowUp" ? -1 : 0;
  if (!step) return;
  event.preventDefault();
  const fields = all(".caption textarea, #next-page"), next = fields[fields.indexOf(field) + step];
  if (!next) return void (isEdited(field) && field.form.requestSubmit());
  next.focus();
  next.setSelectionRange?.(next.value.length, next.value.length);
  next.closest(".card")?.scrollIntoView({ block: "nearest" });
});

// A click that leaves the page, or trains, comes just as the caption that it left is being saved.
document.addEventListener("click", (event) => {
  const clicked = event.target.closest("a[href], header button, [data-rescan]");
  if (!clicked || !document.querySelector(".caption.htmx-request") || !unsavedCaptions().length) return;
  event.preventDefault();
  event.stopPropagation();
  afterSaving = () => {
    afterSaving = null;
    clicked.click();
  };
}, true);

const stale = document.getElementById("stale");
on("click", "[data-rescan]", () => htmx.trigger(document.body, "rescan"));
on("htmx:confirm", "#grid", (grid, event) => {  // a new grid would drop what is typed in the old
  if (event.target !== grid) return;
  stale.hidden = !unsavedCaptions().length;
  if (!stale.hidden) event.preventDefault();
});
document.addEventListener("stale", () => {
  if (document.activeElement.closest(".card")) stale.hidden = false;
  else htmx.trigger(document.body, "rescan");
});

// The recipe.

on("input", "[data-guarded] [name]", (field) => {
  field.form.dataset.unsaved = "";
  field.form.querySelector("[data-save-state]").textContent = "Not saved yet. The plan follows the saved recipe.";
  const table = field.closest(".group")?.querySelector("[data-table]");
  if (table && table !== field && field.value) table.checked = true;
});
on("input", "[data-find-setting]", (search) => {
  const wanted = search.value.trim().toLowerCase();
  for (const group of all(".group")) {
    const fields = all(".field", group);
    for (const field of fields) field.hidden = !field.textContent.toLowerCase().includes(wanted);
    group.hidden = fields.every((field) => field.hidden);
    group.open = wanted !== "";
  }
});
on("keydown", "[data-guarded] input", (field, event) => {  // Enter would press the first button, which trains
  if (event.key !== "Enter") return;
  event.preventDefault();
  if (field.name) field.form.requestSubmit();
});
on("htmx:beforeOnLoad", "[data-guarded]", (form, event) => {
  if (event.detail.xhr.getResponseHeader("HX-Redirect")) delete form.dataset.unsaved;
});
addEventListener("beforeunload", (event) => {
  if (unsavedCaptions().length || document.querySelector("[data-unsaved]")) event.preventDefault();
});

on("submit", "[data-compare]", (form, event) => {
  if (all(":checked", form).length >= 2) return;
  event.preventDefault();
  complain("Tick at least two runs to compare.");
});
