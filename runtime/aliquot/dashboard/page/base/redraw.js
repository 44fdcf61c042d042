// Whatever learns something calls `redraw`. News that comes together is drawn once.

const GATHERING_MS = 20;

let draw = null;
let isDue = false;

export function onChange(callback) {
  draw = callback;
}

export function redraw() {
  if (isDue) return;
  isDue = true;
  setTimeout(() => {
    isDue = false;
    draw();
  }, GATHERING_MS);
}
