// Pointing at anything that comes from a line of the user's lights up all that comes from it.
// A click keeps it lit, and scrolls each listing there.
let pinned = null;

function light(line) {
  for (const each of document.querySelectorAll(".lit")) each.classList.remove("lit");
  for (const each of document.querySelectorAll(`[data-line="${line}"]`)) each.classList.add("lit");
}

function reveal(except) {
  for (const pre of document.querySelectorAll("pre")) {
    const first = pre.querySelector(".lit");
    if (first && pre !== except) pre.scrollTop = first.offsetTop - 60;
  }
}

document.addEventListener("mouseover", ({ target }) => {
  light(pinned ?? target.closest("[data-line]")?.dataset.line);
});

document.addEventListener("click", ({ target }) => {
  if (target.closest("label")) return reveal(null);
  const line = target.closest("[data-line]")?.dataset.line ?? null;
  pinned = line === pinned ? null : line;
  light(line);
  reveal(target.closest("pre"));
  document.getElementById(target.closest("[data-step]")?.dataset.step)?.scrollIntoView();
});
