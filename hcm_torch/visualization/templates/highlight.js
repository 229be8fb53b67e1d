// Highlights the hovered part in all figures. A shape's data-lineage lists its node and that node's ancestors.
(() => {
  const shapes = [...document.querySelectorAll("[data-lineage]")];
  const getTargetPart = (event) => event.target.closest("[data-part]")?.dataset.part;
  let pinnedPart;
  let highlightedPart;

  function highlightPart(part) {
    if (part === highlightedPart) return;
    highlightedPart = part;
    document.body.classList.toggle("has-selection", Boolean(part));
    for (const shape of shapes) shape.classList.toggle("highlighted", shape.dataset.lineage.split(" ").includes(part));
  }

  for (const type of ["pointerover", "focusin"]) {
    document.addEventListener(type, (event) => highlightPart(pinnedPart ?? getTargetPart(event)));
  }
  document.addEventListener("click", (event) => {
    const part = getTargetPart(event);
    pinnedPart = part === pinnedPart ? undefined : part;
    highlightPart(part);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    pinnedPart = undefined;
    highlightPart(undefined);
  });
})();
