// Painting a mask over the photo, with a pointer or the keyboard.

const LONGEST_SIDE = 1024;
const KEY_STEP = 0.03;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class Mask {
  #at = { x: 0.5, y: 0.5 };
  #isDown = false;

  constructor({ canvas, brush, size, eraser, onChange }) {
    Object.assign(this, { canvas, brush, size, eraser, onChange });
    this.context = canvas.getContext("2d", { willReadFrequently: true });
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      canvas.setPointerCapture(event.pointerId);
      this.#at = this.#placeOf(event);
      this.#setPen(true);
    });
    canvas.addEventListener("pointermove", (event) => this.#moveTo(this.#placeOf(event)));
    for (const name of ["pointerup", "pointercancel", "blur"]) canvas.addEventListener(name, () => this.#setPen(false));
    canvas.addEventListener("focus", () => this.#moveTo(this.#at));
    canvas.addEventListener("keydown", (event) => this.#press(event));
  }

  // The server stretches a mask over the photo, so it need not be as large as the photo.
  fit(width, height) {
    const scale = LONGEST_SIDE / Math.max(width, height);
    this.canvas.width = Math.max(1, Math.round(width * scale));
    this.canvas.height = Math.max(1, Math.round(height * scale));
  }

  clear() {
    this.context.clearRect(0, 0, this.canvas.width, this.canvas.height);
    this.onChange();
  }

  get isEmpty() {
    const { data } = this.context.getImageData(0, 0, this.canvas.width, this.canvas.height);
    return !new Uint32Array(data.buffer).some(Boolean);
  }

  // White where it was painted, on black.
  async toFile() {
    const { width, height } = this.canvas;
    const copy = Object.assign(document.createElement("canvas"), { width, height });
    const context = copy.getContext("2d");
    context.drawImage(this.canvas, 0, 0);
    for (const [operation, colour] of [["source-in", "white"], ["destination-over", "black"]]) {
      Object.assign(context, { globalCompositeOperation: operation, fillStyle: colour }).fillRect(0, 0, width, height);
    }
    return new File([await new Promise((done) => copy.toBlob(done))], "mask.png", { type: "image/png" });
  }

  #press(event) {
    const within = (share) => Math.min(1, Math.max(0, share));
    if (event.key === " ") {
      if (!event.repeat) this.#setPen(!this.#isDown);
    } else if (event.key in ARROWS) {
      const [right, down] = ARROWS[event.key];
      this.#moveTo({ x: within(this.#at.x + right * KEY_STEP), y: within(this.#at.y + down * KEY_STEP) });
    } else {
      return;
    }
    event.preventDefault();
  }

  #placeOf({ clientX, clientY }) {
    const box = this.canvas.getBoundingClientRect();
    return { x: (clientX - box.left) / box.width, y: (clientY - box.top) / box.height };
  }

  #setPen(isDown) {
    if (isDown === this.#isDown) return;
    this.#isDown = isDown;
    this.#moveTo(this.#at);
    this.onChange();
  }

  #moveTo(place) {
    const { context, canvas: { width, height } } = this;
    if (this.#isDown) {
      context.globalCompositeOperation = this.eraser.checked ? "destination-out" : "source-over";
      Object.assign(context, { strokeStyle: "magenta", lineCap: "round", lineWidth: (this.size.value / 100) * width });
      context.beginPath();
      context.moveTo(this.#at.x * width, this.#at.y * height);
      // A line of no length is not drawn.
      context.lineTo(place.x * width + 0.01, place.y * height);
      context.stroke();
    }
    this.#at = place;
    Object.assign(this.brush.style, { left: `${place.x * 100}%`, top: `${place.y * 100}%`, width: `${this.size.value}%` });
  }
}
