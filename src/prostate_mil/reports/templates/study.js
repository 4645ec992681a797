const viewer = document.getElementById("viewer");
const panels = viewer.querySelector(".panels");
const slider = document.getElementById("slider");
const sliceNumbers = JSON.parse(viewer.dataset.sliceNumbers);
const regionRows = [...document.querySelectorAll("#regions tbody tr")];
const SLICE_STEP_BY_KEY = { ArrowUp: 1, ArrowRight: 1, ArrowDown: -1, ArrowLeft: -1 };
const WHEEL_PIXELS_PER_SLICE = 40;

function showSlice(index) {
  slider.value = index; // The range input clamps the value.
  viewer.style.setProperty("--index", slider.value);
  document.getElementById("slice").textContent = sliceNumbers[slider.value];
  for (const row of regionRows) row.classList.toggle("active", row.dataset.index === slider.value);
}

function showRegion(row) {
  showSlice(row.dataset.index);
  viewer.scrollIntoView({ block: "nearest" });
}

slider.addEventListener("input", () => showSlice(slider.value));
for (const row of regionRows) row.addEventListener("click", () => showRegion(row));

// A mouse wheel moves one slice per notch. A touchpad sends small deltas, which are accumulated.
let wheelDelta = 0;
panels.addEventListener("wheel", (event) => {
  if (event.ctrlKey) return; // Ctrl + wheel is the browser's zoom.
  event.preventDefault();
  wheelDelta += event.deltaMode ? event.deltaY * WHEEL_PIXELS_PER_SLICE : event.deltaY;
  if (Math.abs(wheelDelta) < WHEEL_PIXELS_PER_SLICE) return;
  showSlice(slider.valueAsNumber - Math.sign(wheelDelta));
  wheelDelta = 0;
}, { passive: false });

for (const figure of panels.children) {
  figure.addEventListener("pointermove", (event) => {
    const bounds = figure.getBoundingClientRect();
    panels.style.setProperty("--x", (event.clientX - bounds.left) / bounds.width);
    panels.style.setProperty("--y", (event.clientY - bounds.top) / bounds.height);
  });
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const overlayToggle = [...viewer.querySelectorAll("[data-key]")].find(
    (checkbox) => checkbox.dataset.key === event.key.toLowerCase(),
  );
  if (event.key in SLICE_STEP_BY_KEY) showSlice(slider.valueAsNumber + SLICE_STEP_BY_KEY[event.key]);
  else if (regionRows[event.key - 1]) showRegion(regionRows[event.key - 1]);
  else if (overlayToggle) overlayToggle.click();
  else return;
  event.preventDefault();
});

showSlice(slider.value);
