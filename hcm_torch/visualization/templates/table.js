// The paginated table of all images. The document holds one page of rows, so its size is independent of the run's.
(() => {
  const PAGE_SIZE = 25;
  const getElement = (id) => document.getElementById(id);
  const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const formatPercent = (fraction) => (fraction === null ? "" : `${(100 * fraction).toFixed(1)}%`);
  const headers = [...document.querySelectorAll("#images th[data-key]")];
  const images = JSON.parse(getElement("rows").textContent).map(
    ([name, mask, outcome, count, score, iou, accuracy, error, warnings], rank) => (
      { name, mask, outcome, count, score, iou, accuracy, error, warnings, rank }
    ),
  );
  const collator = new Intl.Collator(undefined, { numeric: true });
  let sortKey = "rank";
  let sortDirection = 1;
  let pageIndex = 0;

  function compareImages(a, b) {
    if (sortKey === "name") return sortDirection * collator.compare(a.name, b.name);
    const nullsLast = (a[sortKey] === null) - (b[sortKey] === null);
    return nullsLast || sortDirection * (a[sortKey] - b[sortKey]) || a.rank - b.rank;
  }

  function matchesFilters(image) {
    const filter = getElement("filter").value;
    const isInCategory = filter === "warnings" ? image.warnings.length > 0 : !filter || image.outcome === filter;
    return isInCategory && image.name.toLowerCase().includes(getElement("search").value.toLowerCase());
  }

  function appendRow(body, image) {
    const row = body.insertRow();
    const maskCell = row.insertCell();
    if (image.mask) {
      const link = maskCell.appendChild(createElement("a", { href: image.mask }));
      link.append(createElement("img", { loading: "lazy", alt: "mask", onerror: () => link.remove(), src: image.mask }));
    }
    const cells = {
      name: image.name,
      count: image.error ? "" : image.count,
      rank: image.score?.toFixed(2) ?? "",
      iou: formatPercent(image.iou),
      accuracy: formatPercent(image.accuracy),
    };
    for (const header of headers) row.insertCell().textContent = cells[header.dataset.key];
    row.cells[1].className = "name";
    for (const message of [image.error, ...image.warnings].filter(Boolean)) {
      row.cells[1].append(createElement("div", { className: "warning", textContent: message }));
    }
  }

  function showPage(index) {
    pageIndex = index;
    const matches = images.filter(matchesFilters);
    const start = pageIndex * PAGE_SIZE;
    const end = Math.min(start + PAGE_SIZE, matches.length);
    const body = document.querySelector("#images tbody");
    body.replaceChildren();
    for (const image of matches.slice(start, end)) appendRow(body, image);
    getElement("range").value = end ? `${start + 1}–${end} of ${matches.length.toLocaleString("en")}` : "No images";
    getElement("previous").disabled = pageIndex === 0;
    getElement("next").disabled = end === matches.length;
  }

  for (const header of headers) {
    header.addEventListener("click", () => {
      sortDirection = header.dataset.key === sortKey ? -sortDirection : 1;
      sortKey = header.dataset.key;
      for (const otherHeader of headers) otherHeader.removeAttribute("aria-sort");
      header.setAttribute("aria-sort", sortDirection > 0 ? "ascending" : "descending");
      images.sort(compareImages);
      showPage(0);
    });
  }
  getElement("search").addEventListener("input", () => showPage(0));
  getElement("filter").addEventListener("change", () => showPage(0));
  getElement("previous").addEventListener("click", () => showPage(pageIndex - 1));
  getElement("next").addEventListener("click", () => showPage(pageIndex + 1));
  getElement("order").addEventListener("change", ({ target: { value } }) => {
    const gallery = document.querySelector("#parses .gallery");
    gallery.append(...[...gallery.children].sort((a, b) => a.dataset[value] - b.dataset[value]));
  });
  showPage(0);
})();
